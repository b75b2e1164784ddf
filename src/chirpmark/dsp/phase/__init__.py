"""Features of the PLL step response."""
