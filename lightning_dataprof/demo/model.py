"""A small convolutional classifier."""

from __future__ import annotations

import torch
from lightning.pytorch import LightningModule
from torch import nn
from torchmetrics.functional import accuracy

Batch = tuple[torch.Tensor, torch.Tensor]


class Classifier(LightningModule):
    """Three convolutions and a linear head, for images of any size.

    Args:
        classes: The number of outputs.
        channels: The number of channels in an image.
        lr: Adam's learning rate.
    """

    def __init__(self, classes: int = 10, channels: int = 3, lr: float = 3e-3) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.classes, self.lr = classes, lr
        blocks = [
            layer
            for before, after in ((channels, 16), (16, 32), (32, 64))
            for layer in (nn.Conv2d(before, after, 3, stride=2, padding=1), nn.BatchNorm2d(after), nn.ReLU())
        ]
        self.features = nn.Sequential(*blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten())
        self.head = nn.Linear(64, classes)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.head(self.features(images))

    def _loss(self, batch: Batch, split: str) -> torch.Tensor:
        images, labels = batch
        logits = self(images)
        loss = nn.functional.cross_entropy(logits, labels)
        scores = {
            f"{split}_loss": loss,
            f"{split}_accuracy": accuracy(logits, labels, "multiclass", num_classes=self.classes),
        }
        self.log_dict(scores, prog_bar=split != "train", sync_dist=split != "train")
        return loss

    def training_step(self, batch: Batch) -> torch.Tensor:
        return self._loss(batch, "train")

    def validation_step(self, batch: Batch) -> None:
        self._loss(batch, "val")

    def test_step(self, batch: Batch) -> None:
        self._loss(batch, "test")

    def predict_step(self, batch: Batch) -> torch.Tensor:
        return self(batch[0]).argmax(1)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), self.lr)
