# Variance, skewness and kurtosis of instantaneous amplitude, frequency and phase.
name: statistics
