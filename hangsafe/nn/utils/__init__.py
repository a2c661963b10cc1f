"""Gradient clipping, and weights that are computed from other parameters."""

from hangsafe.nn.utils import fusion, parametrizations, parametrize, rnn
from hangsafe.nn.utils.clip_grad import clip_grad_norm_, clip_grad_value_
from hangsafe.nn.utils.fusion import fuse_conv_bn_eval, fuse_conv_bn_weights
from hangsafe.nn.utils.vectors import parameters_to_vector, vector_to_parameters
from hangsafe.nn.utils.weights import remove_spectral_norm, remove_weight_norm, spectral_norm, weight_norm

__all__ = [
    "clip_grad_norm_",
    "clip_grad_value_",
    "parameters_to_vector",
    "vector_to_parameters",
    "spectral_norm",
    "remove_spectral_norm",
    "weight_norm",
    "remove_weight_norm",
    "fuse_conv_bn_eval",
    "fuse_conv_bn_weights",
    "fusion",
    "parametrizations",
    "parametrize",
    "rnn",
]
