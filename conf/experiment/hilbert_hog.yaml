# @package _global_
# HOG features of the Hilbert spectrum of the VMD modes, with k-NN.
defaults:
  - override /augment: none
  - override /preproc: vmd_modes
  - override /spec: hilbert
  - override /selector: hog_features
  - override /model: knn
