"""Layers and models, with PyTorch's names, defaults and state dicts."""

from hangsafe.nn import functional, init, parallel, utils
from hangsafe.nn.activations import (
    ELU,
    GELU,
    Dropout,
    Dropout2d,
    Hardsigmoid,
    Hardswish,
    Hardtanh,
    LeakyReLU,
    LogSoftmax,
    Mish,
    ReLU,
    ReLU6,
    Sigmoid,
    SiLU,
    Softmax,
    Softplus,
    Tanh,
)
from hangsafe.nn.containers import ModuleDict, ModuleList, ParameterDict, ParameterList, Sequential
from hangsafe.nn.layers import Conv2d, Flatten, Identity, Linear
from hangsafe.nn.losses import CrossEntropyLoss, MSELoss
from hangsafe.nn.module import Module
from hangsafe.nn.norm import BatchNorm1d, BatchNorm2d
from hangsafe.nn.parallel import DataParallel, DistributedDataParallel
from hangsafe.nn.parallel.sync_norm import SyncBatchNorm
from hangsafe.nn.parameter import Buffer, Parameter
from hangsafe.nn.pooling import AdaptiveAvgPool2d, AdaptiveMaxPool2d, AvgPool2d, MaxPool2d, Upsample

__all__ = [
    "functional",
    "init",
    "parallel",
    "utils",
    "Module",
    "Parameter",
    "Buffer",
    "ParameterList",
    "ParameterDict",
    "Sequential",
    "ModuleList",
    "ModuleDict",
    "Identity",
    "Flatten",
    "Linear",
    "Conv2d",
    "BatchNorm1d",
    "BatchNorm2d",
    "SyncBatchNorm",
    "DataParallel",
    "DistributedDataParallel",
    "ReLU",
    "ReLU6",
    "LeakyReLU",
    "ELU",
    "GELU",
    "SiLU",
    "Mish",
    "Sigmoid",
    "Tanh",
    "Hardsigmoid",
    "Hardswish",
    "Hardtanh",
    "Softplus",
    "Softmax",
    "LogSoftmax",
    "Dropout",
    "Dropout2d",
    "MaxPool2d",
    "AvgPool2d",
    "AdaptiveAvgPool2d",
    "AdaptiveMaxPool2d",
    "Upsample",
    "CrossEntropyLoss",
    "MSELoss",
]
