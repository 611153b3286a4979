"""The DataModules and the classifier that the files in configs/ name."""

from .data import ImageFolderData, ShapesData, TorchvisionData
from .model import Classifier

__all__ = ["Classifier", "ImageFolderData", "ShapesData", "TorchvisionData"]
