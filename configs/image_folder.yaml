# Your own images, one subfolder per class.
#   dataprof fit --config configs/image_folder.yaml --data.root=path/to/photos --model.classes=5
seed_everything: 0
model:
  class_path: lightning_dataprof.demo.Classifier
  init_args:
    classes: 10 # at least as many as there are subfolders
data:
  class_path: lightning_dataprof.demo.ImageFolderData
  init_args:
    root: photos
    size: 224
    batch_size: 32
    num_workers: 2
trainer:
  max_epochs: 5
  log_every_n_steps: 5
  callbacks:
    - class_path: lightning_dataprof.DataProfiler
