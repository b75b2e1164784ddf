# @package _global_
# The paper's whole grid, on dB images, with a random split and up to its 180 epochs.
defaults:
  - override /augment: none
  - override /model: paper_cnn

dataset:
  split: random
spec:
  scale: db
model:
  fit:
    optimizer: adam
    lr: 0.001
    weight_decay: 0.0001
    schedule: constant
    batch_size: 32
    epochs: 180
    min_steps: 0
    patience: 5
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      preproc: none,vmd2,vmd3,vmd4,vmd5
      spec.ws: 128,256
      selector: none,lbp
