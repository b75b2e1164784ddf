# A file of Shen's LoRa_RFFI_dataset, such as Train/dataset_training_no_aug.h5.
defaults: [base, _self_]

name: shen
devices: 10
enrolled_only: true  # As in his protocol, enroll_path replaces the training devices
radio:
  sf: 7
  bandwidth_hz: 125000
  sample_rate_hz: 1000000
