# A torchvision dataset, with the transforms written out.
#   dataprof fit --config configs/torchvision.yaml
#   dataprof fit --config configs/torchvision.yaml --data.name=MNIST
#   dataprof fit --config configs/torchvision.yaml --data.name=CIFAR10 --model.channels=3
seed_everything: 0
model:
  class_path: lightning_dataprof.demo.Classifier
  init_args:
    classes: 10
    channels: 1
data:
  class_path: lightning_dataprof.demo.TorchvisionData
  init_args:
    name: FashionMNIST
    batch_size: 128
    num_workers: 2
    val_fraction: 0.1
    train_transforms:
      - class_path: torchvision.transforms.v2.RandomCrop
        init_args: {size: 28, padding: 2}
      - class_path: torchvision.transforms.v2.ToImage
      - class_path: torchvision.transforms.v2.ToDtype
        init_args: {dtype: torch.float32, scale: true}
      - class_path: lightning_dataprof.AutoNormalize
    val_transforms:
      - class_path: torchvision.transforms.v2.CenterCrop
        init_args: {size: 28}
      - class_path: torchvision.transforms.v2.ToImage
      - class_path: torchvision.transforms.v2.ToDtype
        init_args: {dtype: torch.float32, scale: true}
      - class_path: lightning_dataprof.AutoNormalize
trainer:
  max_epochs: 2
  callbacks:
    - class_path: lightning_dataprof.DataProfiler
