name: transformer
dimension: 64
layers: 2
fit:
  loss: {name: cross_entropy}
  optimizer: adamw
  lr: 0.002
  weight_decay: 0.01
  schedule: one_cycle
  batch_size: 32
  epochs: 6
  min_steps: 600
  patience: null
gallery:
  name: gaussian
  features: inputs  # A classifier's embedding maps unknown devices onto enrolled ones
  elsewhere: true
  margin: 1
