"""Models for text, image classification and segmentation. Their weights are random, unless `from_pretrained`."""

from hangsafe.models.gpt import GPT2
from hangsafe.models.pretrained import from_pretrained
from hangsafe.models.resnet import resnet18, resnet50, resnet110
from hangsafe.models.segmentation import pspnet
from hangsafe.models.vit import ViT

__all__ = ["resnet18", "resnet50", "resnet110", "pspnet", "GPT2", "ViT", "from_pretrained"]
