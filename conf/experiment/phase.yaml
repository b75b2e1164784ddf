# @package _global_
# The phase fingerprint.
defaults:
  - override /augment: none
  - override /preproc: phase
  - override /spec: none
  - override /selector: none
  - override /model: lda

preproc:
  precision: true
model:
  gallery:
    name: phase
    drift: 1.25  # The rejection threshold's margin for warm-up and channel shift
    drift_hz: 1000  # Its margin for CFO, with preproc.cfo: warm-up and a receiver error of 1 ppm
