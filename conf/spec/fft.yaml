# The spectrum of the whole burst.
name: fft
middle_share: 0.25  # Twice the chirp bandwidth
magnitude: false  # true discards the phase
