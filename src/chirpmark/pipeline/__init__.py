"""The preprocessor, which runs the stages, and the cache of their outputs."""
