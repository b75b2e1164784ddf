"""Models that map a burst's features to an embedding and, optionally, class logits."""
