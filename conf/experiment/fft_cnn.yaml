# @package _global_
# A 1-D CNN on the spectrum of the corrected burst.
defaults:
  - override /augment: none
  - override /preproc: none
  - override /spec: fft
  - override /selector: none
  - override /model: cnn1d

model:
  gallery:
    acceptance_spreads: 0.25  # Warm-up moves one board's spectrum close to another's
