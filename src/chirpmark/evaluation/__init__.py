"""Closed-set and open-set metrics, confound baselines and robustness curves."""
