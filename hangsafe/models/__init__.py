"""Models for image classification and segmentation, with random weights."""

from hangsafe.models.resnet import resnet18, resnet50, resnet110
from hangsafe.models.segmentation import pspnet

__all__ = ["resnet18", "resnet50", "resnet110", "pspnet"]
