# Draws 600 JPEG files of three shapes and trains on them. No download.
#   dataprof fit --config configs/demo.yaml
seed_everything: 0
model:
  class_path: lightning_dataprof.demo.Classifier
  init_args:
    classes: 3
data:
  class_path: lightning_dataprof.demo.ShapesData
trainer:
  max_epochs: 8
  log_every_n_steps: 5
  devices: 1
  enable_model_summary: false
  callbacks:
    - class_path: lightning_dataprof.DataProfiler
