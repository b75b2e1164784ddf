"""Training runs: config, splits, Lightning modules, calibration, sweeps and Hydra."""
