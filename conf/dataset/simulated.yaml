# Simulated devices. test_path may be another_day (drift) or another_room (drift and multipath).
defaults: [base, _self_]

name: simulated
path: first_day
radio:
  sf: 7
  bandwidth_hz: 125000
devices: 10
bursts_per_device: 500
test_bursts_per_device: 100  # Of test_path
snr_db: 48
seed: 0  # Draws the devices and their bursts
