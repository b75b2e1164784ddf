# @package _global_
# Higher-order statistics of the VMD modes, with a linear SVM. model=knn is the other variant.
defaults:
  - override /augment: none
  - override /preproc: vmd_modes
  - override /spec: statistics
  - override /selector: none
  - override /model: linear_svm

model:
  gallery:
    margin: 3  # Its nearly constant features shift far in another room
