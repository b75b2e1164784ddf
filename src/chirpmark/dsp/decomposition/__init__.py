"""Mode decompositions."""
