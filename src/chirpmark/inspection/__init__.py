"""Statistics and figures of recordings and data sets."""
