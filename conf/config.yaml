defaults:
  - _self_
  - dataset: simulated
  - augment: noise
  - preproc: vmd
  - spec: stft
  - selector: lbp
  - model: attention_cnn
  - trainer: default
  - experiment: null
  - override hydra/hydra_logging: none
  - override hydra/job_logging: none

seed: 0
bundle: null  # A saved bundle to test instead of training
calibrate: false  # Calibrate that bundle's open-set thresholds on the validation split first
resume: null  # An interrupted run's directory, to resume from its checkpoint
# For both rates, null is the tested bundle's own, or else 0.01.
false_alarm: null  # The target false rejection rate (FRR) of known devices' bursts
false_accept: null  # The target false acceptance rate (FAR) of unknown devices' bursts
robustness: true  # Also test with added noise and multipath

paths:
  cache: .chirpmark/cache
cache_limit_gb: 20

tracking:
  uri: null  # null is MLFLOW_TRACKING_URI, or else mlflow.db in the working directory
  experiment: chirpmark

hydra:
  job:
    name: train
    chdir: false
  run:
    dir: outputs/${now:%Y-%m-%d}/${now:%H-%M-%S-%f}
  sweep:
    dir: multirun/${now:%Y-%m-%d}/${now:%H-%M-%S-%f}
  callbacks:
    chirpmark:
      _target_: chirpmark.training.hydra_app.RunSetupCallback
  help:
    app_name: chirpmark train
    header: |
      Train and test a model. Override any setting as KEY=VALUE; -m sweeps over KEY=A,B.
