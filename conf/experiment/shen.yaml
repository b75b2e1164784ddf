# @package _global_
# Shen, Zhang, Marshall and Cavallaro's method.
defaults:
  - override /augment: channel
  - override /preproc: none
  - override /spec: ratio
  - override /selector: none
  - override /model: shen

augment:
  snr_band: sampled
