name: attention_cnn
conv: fast  # direct is the same network on torch's own layers
attenuate_noise: true  # Mute the pixels that only hold noise
fit:
  loss: {name: cross_entropy}
  optimizer: adam
  lr: 0.003
  weight_decay: 0.0001
  schedule: one_cycle  # or constant
  batch_size: 32
  epochs: 1
  min_steps: 400  # Small data sets get more epochs
  patience: null  # Stop after this many epochs without a better validation loss
gallery:
  name: gaussian
  features: inputs  # Not embeddings: training removes much of what sets an unknown device apart
  elsewhere: true  # Calibrate the rejection threshold for channel shift
  margin: 1  # Multiplies that threshold
