"""Open-set classifiers over embeddings."""
