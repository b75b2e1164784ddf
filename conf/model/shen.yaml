name: shen_resnet
fit:
  loss: {name: triplet, margin: 0.1}
  optimizer: rmsprop
  lr: 0.001
  weight_decay: 0
  schedule: one_cycle
  batch_size: 32
  epochs: 2
  min_steps: 300
  patience: null
gallery:
  name: neighbours
  packets: 100
  neighbours: 15
  elsewhere: true  # Calibrate the rejection threshold for channel shift
  margin: 1.25  # For warm-up: this network is trained to be invariant to the simulated channels
