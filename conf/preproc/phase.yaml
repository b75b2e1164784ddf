name: phase
cfo: false  # Also use the carrier frequency offset. It is discriminative, but drifts and is easy to imitate
precision: false  # Append each coordinate's weight at the burst's noise level, for the phase gallery
