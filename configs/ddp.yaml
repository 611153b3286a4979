# Two processes. Set accelerator to gpu where there are two GPUs.
#   dataprof fit --config configs/ddp.yaml
seed_everything: 0
model:
  class_path: lightning_dataprof.demo.Classifier
  init_args:
    classes: 3
data:
  class_path: lightning_dataprof.demo.ShapesData
trainer:
  accelerator: cpu
  strategy: ddp
  devices: 2
  max_epochs: 2
  log_every_n_steps: 4
  callbacks:
    - class_path: lightning_dataprof.DataProfiler
