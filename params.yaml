# What `dvc repro` runs. For your own data, change this one entry, such as to
#   dataset: {name: folder, path: recordings}
# It takes any dataset.* setting. DVC watches `path`; simulated data has only its settings there.
# For a list of paths, replace that dependency in dvc.yaml by ${dataset.path[0]}, ${dataset.path[1]}...
dataset: {name: simulated, path: conf/dataset/simulated.yaml}

# A run for each combination. The paper's whole grid has vmd2, vmd3 and vmd5 too.
grid:
  preproc: [none, vmd4]
  ws: [128, 256]
  selector: [none, lbp]
  seed: [0]

# More arguments for every run.
overrides: trainer.accelerator=auto
