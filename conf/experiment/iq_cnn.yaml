# @package _global_
# A 1-D CNN on the IQ samples of the corrected burst.
defaults:
  - override /augment: none
  - override /preproc: none
  - override /spec: none
  - override /selector: none
  - override /model: cnn1d
