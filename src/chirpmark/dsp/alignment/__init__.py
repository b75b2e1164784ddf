"""Estimation and removal of CFO, delay and phase."""
