"""Layers and models, with PyTorch's names, defaults and state dicts."""

# ruff: noqa: F401

from typing import TYPE_CHECKING

from hangsafe._base import missing
from hangsafe.nn import functional, init, parallel, utils
from hangsafe.nn.activations import (
    CELU,
    ELU,
    GELU,
    GLU,
    SELU,
    AlphaDropout,
    Dropout,
    Dropout1d,
    Dropout2d,
    Dropout3d,
    Hardshrink,
    Hardsigmoid,
    Hardswish,
    Hardtanh,
    LeakyReLU,
    LogSigmoid,
    LogSoftmax,
    Mish,
    ReLU,
    ReLU6,
    Sigmoid,
    SiLU,
    Softmax,
    Softmax2d,
    Softmin,
    Softplus,
    Softshrink,
    Softsign,
    Tanh,
    Tanhshrink,
    Threshold,
)
from hangsafe.nn.attention import (
    MultiheadAttention,
    Transformer,
    TransformerDecoder,
    TransformerDecoderLayer,
    TransformerEncoder,
    TransformerEncoderLayer,
)
from hangsafe.nn.containers import ModuleDict, ModuleList, ParameterDict, ParameterList, Sequential
from hangsafe.nn.layers import (
    Bilinear,
    Conv1d,
    Conv2d,
    Conv3d,
    ConvTranspose1d,
    ConvTranspose2d,
    ConvTranspose3d,
    Embedding,
    Flatten,
    Identity,
    Linear,
    PReLU,
    Unflatten,
)
from hangsafe.nn.losses import (
    BCELoss,
    BCEWithLogitsLoss,
    CosineEmbeddingLoss,
    CosineSimilarity,
    CrossEntropyLoss,
    HingeEmbeddingLoss,
    HuberLoss,
    KLDivLoss,
    L1Loss,
    MarginRankingLoss,
    MSELoss,
    MultiLabelSoftMarginLoss,
    NLLLoss,
    PairwiseDistance,
    SmoothL1Loss,
    TripletMarginLoss,
)
from hangsafe.nn.module import Module
from hangsafe.nn.norm import (
    BatchNorm1d,
    BatchNorm2d,
    BatchNorm3d,
    GroupNorm,
    InstanceNorm1d,
    InstanceNorm2d,
    InstanceNorm3d,
    LayerNorm,
    LocalResponseNorm,
    RMSNorm,
)
from hangsafe.nn.parallel import DataParallel, DistributedDataParallel
from hangsafe.nn.parallel.sync_norm import SyncBatchNorm
from hangsafe.nn.parameter import Buffer, Parameter
from hangsafe.nn.pooling import (
    AdaptiveAvgPool1d,
    AdaptiveAvgPool2d,
    AdaptiveAvgPool3d,
    AdaptiveMaxPool1d,
    AdaptiveMaxPool2d,
    AdaptiveMaxPool3d,
    AvgPool1d,
    AvgPool2d,
    AvgPool3d,
    ChannelShuffle,
    CircularPad1d,
    CircularPad2d,
    CircularPad3d,
    ConstantPad1d,
    ConstantPad2d,
    ConstantPad3d,
    Fold,
    LPPool2d,
    MaxPool1d,
    MaxPool2d,
    MaxPool3d,
    MaxUnpool2d,
    PixelShuffle,
    PixelUnshuffle,
    ReflectionPad1d,
    ReflectionPad2d,
    ReflectionPad3d,
    ReplicationPad1d,
    ReplicationPad2d,
    ReplicationPad3d,
    Unfold,
    Upsample,
    UpsamplingBilinear2d,
    UpsamplingNearest2d,
    ZeroPad1d,
    ZeroPad2d,
    ZeroPad3d,
)

__all__ = [
    "functional",
    "init",
    "parallel",
    "utils",
    *(name for name in dir() if name[0].isupper() and name != "TYPE_CHECKING"),
]

# Model files name these in `isinstance` tests, and in classes that a given model may never build.
RNN, LSTM, GRU, RNNCell, LSTMCell, GRUCell, RNNBase = (
    missing.refusing(f"nn.{name}") for name in "RNN LSTM GRU RNNCell LSTMCell GRUCell RNNBase".split()
)

if not TYPE_CHECKING:  # so that a type checker still reports unknown names
    __getattr__ = missing.getattr_for(__name__)
