# Written by `make names`. Do not edit.
from hangsafe._tensor.ops.pooling import adaptive_avg_pool1d as adaptive_avg_pool1d
from hangsafe._tensor.ops.pooling import adaptive_avg_pool2d as adaptive_avg_pool2d
from hangsafe._tensor.ops.pooling import adaptive_avg_pool3d as adaptive_avg_pool3d
from hangsafe._tensor.ops.pooling import adaptive_max_pool1d as adaptive_max_pool1d
from hangsafe._tensor.ops.pooling import adaptive_max_pool2d as adaptive_max_pool2d
from hangsafe._tensor.ops.pooling import adaptive_max_pool3d as adaptive_max_pool3d
from hangsafe._tensor.ops.resizing import affine_grid as affine_grid
from hangsafe._tensor.ops.activations import alpha_dropout as alpha_dropout
from hangsafe._tensor.ops.pooling import avg_pool1d as avg_pool1d
from hangsafe._tensor.ops.pooling import avg_pool2d as avg_pool2d
from hangsafe._tensor.ops.pooling import avg_pool3d as avg_pool3d
from hangsafe._tensor.ops.norm import batch_norm as batch_norm
from hangsafe._tensor.ops.contractions import bilinear as bilinear
from hangsafe._tensor.ops.other_losses import binary_cross_entropy as binary_cross_entropy
from hangsafe._tensor.ops.other_losses import binary_cross_entropy_with_logits as binary_cross_entropy_with_logits
from hangsafe._tensor.ops.activations import celu as celu
from hangsafe._tensor.ops.rearranging import channel_shuffle as channel_shuffle
from hangsafe._tensor.ops.other_convolutions import conv1d as conv1d
from hangsafe._tensor.ops.convolution import conv2d as conv2d
from hangsafe._tensor.ops.other_convolutions import conv3d as conv3d
from hangsafe._tensor.ops.other_convolutions import conv_transpose1d as conv_transpose1d
from hangsafe._tensor.ops.other_convolutions import conv_transpose2d as conv_transpose2d
from hangsafe._tensor.ops.other_convolutions import conv_transpose3d as conv_transpose3d
from hangsafe._tensor.ops.other_losses import cosine_embedding_loss as cosine_embedding_loss
from hangsafe._tensor.ops.contractions import cosine_similarity as cosine_similarity
from hangsafe._tensor.ops.losses import cross_entropy as cross_entropy
from hangsafe._tensor.ops.activations import dropout as dropout
from hangsafe._tensor.ops.activations import dropout1d as dropout1d
from hangsafe._tensor.ops.activations import dropout2d as dropout2d
from hangsafe._tensor.ops.activations import dropout3d as dropout3d
from hangsafe._tensor.ops.activations import elu as elu
from hangsafe._tensor.ops.activations import elu_ as elu_
from hangsafe._tensor.ops.attention import embedding as embedding
from hangsafe._tensor.ops.padding import fold as fold
from hangsafe._tensor.ops.activations import gelu as gelu
from hangsafe._tensor.ops.activations import glu as glu
from hangsafe._tensor.ops.resizing import grid_sample as grid_sample
from hangsafe._tensor.ops.normalization import group_norm as group_norm
from hangsafe._tensor.ops.drawing import gumbel_softmax as gumbel_softmax
from hangsafe._tensor.ops.activations import hardshrink as hardshrink
from hangsafe._tensor.ops.activations import hardsigmoid as hardsigmoid
from hangsafe._tensor.ops.activations import hardswish as hardswish
from hangsafe._tensor.ops.activations import hardtanh as hardtanh
from hangsafe._tensor.ops.other_losses import hinge_embedding_loss as hinge_embedding_loss
from hangsafe._tensor.ops.other_losses import huber_loss as huber_loss
from hangsafe._tensor.ops.normalization import instance_norm as instance_norm
from hangsafe._tensor.ops.resizing import interpolate as interpolate
from hangsafe._tensor.ops.other_losses import kl_div as kl_div
from hangsafe._tensor.ops.other_losses import l1_loss as l1_loss
from hangsafe._tensor.ops.normalization import layer_norm as layer_norm
from hangsafe._tensor.ops.activations import leaky_relu as leaky_relu
from hangsafe._tensor.ops.activations import leaky_relu_ as leaky_relu_
from hangsafe._tensor.ops.products import linear as linear
from hangsafe._tensor.ops.normalization import local_response_norm as local_response_norm
from hangsafe._tensor.ops.activations import log_softmax as log_softmax
from hangsafe._tensor.ops.activations import logsigmoid as logsigmoid
from hangsafe._tensor.ops.pooling import lp_pool2d as lp_pool2d
from hangsafe._tensor.ops.other_losses import margin_ranking_loss as margin_ranking_loss
from hangsafe._tensor.ops.pooling import max_pool1d as max_pool1d
from hangsafe._tensor.ops.pooling import max_pool2d as max_pool2d
from hangsafe._tensor.ops.pooling import max_pool3d as max_pool3d
from hangsafe._tensor.ops.pooling import max_unpool2d as max_unpool2d
from hangsafe._tensor.ops.activations import mish as mish
from hangsafe._tensor.ops.other_losses import mse_loss as mse_loss
from hangsafe._tensor.ops.attention import multi_head_attention_forward as multi_head_attention_forward
from hangsafe._tensor.ops.other_losses import multilabel_soft_margin_loss as multilabel_soft_margin_loss
from hangsafe._tensor.ops.losses import nll_loss as nll_loss
from hangsafe._tensor.ops.normalization import normalize as normalize
from hangsafe._tensor.ops.losses import one_hot as one_hot
from hangsafe._tensor.ops.padding import pad as pad
from hangsafe._tensor.ops.contractions import pairwise_distance as pairwise_distance
from hangsafe._tensor.ops.rearranging import pixel_shuffle as pixel_shuffle
from hangsafe._tensor.ops.rearranging import pixel_unshuffle as pixel_unshuffle
from hangsafe._tensor.ops.activations import prelu as prelu
from hangsafe._tensor.ops.activations import relu as relu
from hangsafe._tensor.ops.activations import relu6 as relu6
from hangsafe._tensor.ops.activations import relu_ as relu_
from hangsafe._tensor.ops.normalization import rms_norm as rms_norm
from hangsafe._tensor.ops.attention import scaled_dot_product_attention as scaled_dot_product_attention
from hangsafe._tensor.ops.activations import selu as selu
from hangsafe._tensor.ops.functions import sigmoid as sigmoid
from hangsafe._tensor.ops.activations import silu as silu
from hangsafe._tensor.ops.other_losses import smooth_l1_loss as smooth_l1_loss
from hangsafe._tensor.ops.activations import softmax as softmax
from hangsafe._tensor.ops.activations import softmin as softmin
from hangsafe._tensor.ops.activations import softplus as softplus
from hangsafe._tensor.ops.activations import softshrink as softshrink
from hangsafe._tensor.ops.activations import softsign as softsign
from hangsafe._tensor.ops.functions import tanh as tanh
from hangsafe._tensor.ops.activations import tanhshrink as tanhshrink
from hangsafe._tensor.ops.activations import threshold as threshold
from hangsafe._tensor.ops.other_losses import triplet_margin_loss as triplet_margin_loss
from hangsafe._tensor.ops.padding import unfold as unfold
from hangsafe._tensor.ops.resizing import interpolate as upsample
from hangsafe._tensor.ops.resizing import upsample_bilinear as upsample_bilinear
from hangsafe._tensor.ops.resizing import upsample_nearest as upsample_nearest

__all__ = [
    "adaptive_avg_pool1d",
    "adaptive_avg_pool2d",
    "adaptive_avg_pool3d",
    "adaptive_max_pool1d",
    "adaptive_max_pool2d",
    "adaptive_max_pool3d",
    "affine_grid",
    "alpha_dropout",
    "avg_pool1d",
    "avg_pool2d",
    "avg_pool3d",
    "batch_norm",
    "bilinear",
    "binary_cross_entropy",
    "binary_cross_entropy_with_logits",
    "celu",
    "channel_shuffle",
    "conv1d",
    "conv2d",
    "conv3d",
    "conv_transpose1d",
    "conv_transpose2d",
    "conv_transpose3d",
    "cosine_embedding_loss",
    "cosine_similarity",
    "cross_entropy",
    "dropout",
    "dropout1d",
    "dropout2d",
    "dropout3d",
    "elu",
    "elu_",
    "embedding",
    "fold",
    "gelu",
    "glu",
    "grid_sample",
    "group_norm",
    "gumbel_softmax",
    "hardshrink",
    "hardsigmoid",
    "hardswish",
    "hardtanh",
    "hinge_embedding_loss",
    "huber_loss",
    "instance_norm",
    "interpolate",
    "kl_div",
    "l1_loss",
    "layer_norm",
    "leaky_relu",
    "leaky_relu_",
    "linear",
    "local_response_norm",
    "log_softmax",
    "logsigmoid",
    "lp_pool2d",
    "margin_ranking_loss",
    "max_pool1d",
    "max_pool2d",
    "max_pool3d",
    "max_unpool2d",
    "mish",
    "mse_loss",
    "multi_head_attention_forward",
    "multilabel_soft_margin_loss",
    "nll_loss",
    "normalize",
    "one_hot",
    "pad",
    "pairwise_distance",
    "pixel_shuffle",
    "pixel_unshuffle",
    "prelu",
    "relu",
    "relu6",
    "relu_",
    "rms_norm",
    "scaled_dot_product_attention",
    "selu",
    "sigmoid",
    "silu",
    "smooth_l1_loss",
    "softmax",
    "softmin",
    "softplus",
    "softshrink",
    "softsign",
    "tanh",
    "tanhshrink",
    "threshold",
    "triplet_margin_loss",
    "unfold",
    "upsample",
    "upsample_bilinear",
    "upsample_nearest",
]
