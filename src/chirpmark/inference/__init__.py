"""The model bundle, its file format, prediction and enrollment."""
