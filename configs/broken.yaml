# Broken on purpose, to show a finding: Normalize is given bytes, since nothing converts them to float.
#   dataprof fit --config configs/broken.yaml
seed_everything: 0
model:
  class_path: lightning_dataprof.demo.Classifier
  init_args:
    classes: 3
data:
  class_path: lightning_dataprof.demo.ShapesData
  init_args:
    train_transforms: &steps
      - class_path: torchvision.transforms.v2.Resize
        init_args: {size: [64, 64]}
      - class_path: torchvision.transforms.v2.ToImage
      - class_path: torchvision.transforms.v2.Normalize
        init_args: {mean: [0.5, 0.5, 0.5], std: [0.5, 0.5, 0.5]}
    val_transforms: *steps
trainer:
  max_epochs: 1
  devices: 1
  enable_model_summary: false
  callbacks:
    - class_path: lightning_dataprof.DataProfiler
