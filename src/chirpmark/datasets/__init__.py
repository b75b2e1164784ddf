"""Data sets of labeled bursts, their splits and augmentation."""
