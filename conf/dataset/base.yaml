# What every data set's file extends.
name: ???
path: null  # Or a list, with one entry for each session
test_path: null  # Another recording, which is then the whole test set
enroll_path: null  # Devices to enroll before the test
enrolled_only: false  # Then classify among those devices only
radio:  # null is read from the data
  sf: null
  bandwidth_hz: null
  sample_rate_hz: null
  symbols: [0, 0, 0, 0, 0, 0, 0, 0]
devices: null  # How many to take, or their labels; null is all
bursts_per_device: null
test_bursts_per_device: null  # The same limit for test_path
unknown: []  # Labels excluded from training, and tested as unknown devices
split: ordered  # or random, kfold, session
folds: null  # kfold has 5 by default, and session one for each path
fold: 0  # The fold to test on
