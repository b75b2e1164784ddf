# Lightning's arguments. Add any other with a plus, as in +trainer.gradient_clip_val=1.
accelerator: auto
devices: 1
num_nodes: 1
strategy: auto
precision: 32-true
max_epochs: null  # null leaves it to model.fit
callbacks: null  # A list or mapping of Lightning callbacks, each with a _target_
logger: null  # A Lightning logger with a _target_, or a list. MLflow tracking needs none.
