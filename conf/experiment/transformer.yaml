# @package _global_
# A transformer encoder on the spectrogram of the corrected burst.
defaults:
  - override /augment: none
  - override /preproc: none
  - override /spec: stft
  - override /selector: none
  - override /model: transformer

spec:
  scale: linear
