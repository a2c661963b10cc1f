# Written by `make names`. Do not edit.
from hangsafe._tensor.ops.functions import abs as abs
from hangsafe._tensor.ops.formulas import acos as acos
from hangsafe._tensor.ops.formulas import acosh as acosh
from hangsafe._tensor.ops.arithmetic import add as add
from hangsafe._tensor.ops.formulas import addcdiv as addcdiv
from hangsafe._tensor.ops.formulas import addcmul as addcmul
from hangsafe._tensor.ops.contractions import addmm as addmm
from hangsafe._tensor.ops.reductions import all as all
from hangsafe._tensor.ops.arithmetic import allclose as allclose
from hangsafe._tensor.ops.reductions import amax as amax
from hangsafe._tensor.ops.reductions import amin as amin
from hangsafe._tensor.ops.accumulating import aminmax as aminmax
from hangsafe._tensor.ops.reductions import any as any
from hangsafe._tensor.ops.creation import arange as arange
from hangsafe._tensor.ops.formulas import acos as arccos
from hangsafe._tensor.ops.formulas import acosh as arccosh
from hangsafe._tensor.ops.formulas import asin as arcsin
from hangsafe._tensor.ops.formulas import asinh as arcsinh
from hangsafe._tensor.ops.formulas import atan as arctan
from hangsafe._tensor.ops.arithmetic import atan2 as arctan2
from hangsafe._tensor.ops.formulas import atanh as arctanh
from hangsafe._tensor.ops.questions import are_deterministic_algorithms_enabled as are_deterministic_algorithms_enabled
from hangsafe._tensor.ops.reductions import argmax as argmax
from hangsafe._tensor.ops.reductions import argmin as argmin
from hangsafe._tensor.ops.sorting import argsort as argsort
from hangsafe._tensor.ops.scattering import argwhere as argwhere
from hangsafe._tensor.ops.rearranging import as_strided as as_strided
from hangsafe._tensor.ops.creation import as_tensor as as_tensor
from hangsafe._tensor.ops.formulas import asin as asin
from hangsafe._tensor.ops.formulas import asinh as asinh
from hangsafe._tensor.ops.formulas import atan as atan
from hangsafe._tensor.ops.arithmetic import atan2 as atan2
from hangsafe._tensor.ops.formulas import atanh as atanh
from hangsafe._tensor.ops.rearranging import atleast_1d as atleast_1d
from hangsafe._tensor.ops.rearranging import atleast_2d as atleast_2d
from hangsafe._tensor.ops.rearranging import atleast_3d as atleast_3d
from hangsafe._tensor.ops.contractions import baddbmm as baddbmm
from hangsafe._tensor.ops.drawing import bernoulli as bernoulli
from hangsafe._tensor.ops.scattering import bincount as bincount
from hangsafe._tensor.ops.arithmetic import bitwise_and as bitwise_and
from hangsafe._tensor.ops.formulas import bitwise_left_shift as bitwise_left_shift
from hangsafe._tensor.ops.arithmetic import bitwise_not as bitwise_not
from hangsafe._tensor.ops.arithmetic import bitwise_or as bitwise_or
from hangsafe._tensor.ops.formulas import bitwise_right_shift as bitwise_right_shift
from hangsafe._tensor.ops.arithmetic import bitwise_xor as bitwise_xor
from hangsafe._tensor.ops.rearranging import block_diag as block_diag
from hangsafe._tensor.ops.contractions import bmm as bmm
from hangsafe._tensor.ops.rearranging import broadcast_shapes as broadcast_shapes
from hangsafe._tensor.ops.rearranging import broadcast_tensors as broadcast_tensors
from hangsafe._tensor.ops.rearranging import broadcast_to as broadcast_to
from hangsafe._tensor.ops.sorting import bucketize as bucketize
from hangsafe._tensor.ops.rearranging import cartesian_prod as cartesian_prod
from hangsafe._tensor.ops.shapes import cat as cat
from hangsafe._tensor.ops.contractions import cdist as cdist
from hangsafe._tensor.ops.functions import ceil as ceil
from hangsafe._tensor.ops.rearranging import channel_shuffle as channel_shuffle
from hangsafe._tensor.ops.shapes import chunk as chunk
from hangsafe._tensor.ops.arithmetic import clamp as clamp
from hangsafe._tensor.ops.formulas import clamp_max as clamp_max
from hangsafe._tensor.ops.formulas import clamp_min as clamp_min
from hangsafe._tensor.ops.arithmetic import clamp as clip
from hangsafe._tensor.ops.convert import clone as clone
from hangsafe._tensor.ops.rearranging import column_stack as column_stack
from hangsafe._tensor.ops.shapes import cat as concat
from hangsafe._tensor.ops.shapes import cat as concatenate
from hangsafe._tensor.ops.formulas import copysign as copysign
from hangsafe._tensor.ops.functions import cos as cos
from hangsafe._tensor.ops.formulas import cosh as cosh
from hangsafe._tensor.ops.contractions import cosine_similarity as cosine_similarity
from hangsafe._tensor.ops.accumulating import count_nonzero as count_nonzero
from hangsafe._tensor.ops.contractions import cross as cross
from hangsafe._tensor.ops.accumulating import cummax as cummax
from hangsafe._tensor.ops.accumulating import cummin as cummin
from hangsafe._tensor.ops.accumulating import cumprod as cumprod
from hangsafe._tensor.ops.accumulating import cumsum as cumsum
from hangsafe._tensor.ops.formulas import deg2rad as deg2rad
from hangsafe._tensor.ops.convert import detach as detach
from hangsafe._tensor.ops.rearranging import diag as diag
from hangsafe._tensor.ops.rearranging import diag_embed as diag_embed
from hangsafe._tensor.ops.rearranging import diagonal as diagonal
from hangsafe._tensor.ops.accumulating import diff as diff
from hangsafe._tensor.ops.arithmetic import div as div
from hangsafe._tensor.ops.arithmetic import div as divide
from hangsafe._tensor.ops.contractions import dot as dot
from hangsafe._tensor.ops.rearranging import dstack as dstack
from hangsafe._tensor.ops.contractions import einsum as einsum
from hangsafe._tensor.ops.creation import empty as empty
from hangsafe._tensor.ops.creation import empty_like as empty_like
from hangsafe._tensor.ops.arithmetic import eq as eq
from hangsafe._tensor.ops.arithmetic import equal as equal
from hangsafe._tensor.ops.functions import erf as erf
from hangsafe._tensor.ops.functions import erfc as erfc
from hangsafe._tensor.ops.functions import erfinv as erfinv
from hangsafe._tensor.ops.functions import exp as exp
from hangsafe._tensor.ops.formulas import exp2 as exp2
from hangsafe._tensor.ops.functions import expm1 as expm1
from hangsafe._tensor.ops.creation import eye as eye
from hangsafe._tensor.ops.formulas import trunc as fix
from hangsafe._tensor.ops.shapes import flatten as flatten
from hangsafe._tensor.ops.shapes import flip as flip
from hangsafe._tensor.ops.rearranging import fliplr as fliplr
from hangsafe._tensor.ops.rearranging import flipud as flipud
from hangsafe._tensor.ops.functions import floor as floor
from hangsafe._tensor.ops.arithmetic import floor_divide as floor_divide
from hangsafe._tensor.ops.formulas import fmax as fmax
from hangsafe._tensor.ops.formulas import fmin as fmin
from hangsafe._tensor.ops.formulas import fmod as fmod
from hangsafe._tensor.ops.formulas import frac as frac
from hangsafe._tensor.ops.interop import from_dlpack as from_dlpack
from hangsafe._tensor.ops.creation import from_numpy as from_numpy
from hangsafe._tensor.ops.creation import full as full
from hangsafe._tensor.ops.creation import full_like as full_like
from hangsafe._tensor.ops.indexing import gather as gather
from hangsafe._tensor.ops.arithmetic import ge as ge
from hangsafe._tensor.ops.contractions import outer as ger
from hangsafe._tensor.ops.questions import get_autocast_cpu_dtype as get_autocast_cpu_dtype
from hangsafe._tensor.ops.questions import get_autocast_dtype as get_autocast_dtype
from hangsafe._tensor.ops.questions import get_autocast_gpu_dtype as get_autocast_gpu_dtype
from hangsafe._tensor.ops.questions import get_default_device as get_default_device
from hangsafe._tensor.ops.questions import get_default_dtype as get_default_dtype
from hangsafe._tensor.ops.questions import get_num_threads as get_num_threads
from hangsafe._tensor.ops.questions import get_rng_state as get_rng_state
from hangsafe._tensor.ops.arithmetic import gt as greater
from hangsafe._tensor.ops.arithmetic import ge as greater_equal
from hangsafe._tensor.ops.normalization import group_norm as group_norm
from hangsafe._tensor.ops.arithmetic import gt as gt
from hangsafe._tensor.ops.scattering import histc as histc
from hangsafe._tensor.ops.rearranging import hstack as hstack
from hangsafe._tensor.ops.formulas import hypot as hypot
from hangsafe._tensor.ops.scattering import index_add as index_add
from hangsafe._tensor.ops.scattering import index_copy as index_copy
from hangsafe._tensor.ops.scattering import index_fill as index_fill
from hangsafe._tensor.ops.scattering import index_put as index_put
from hangsafe._tensor.ops.indexing import index_select as index_select
from hangsafe._tensor.ops.questions import initial_seed as initial_seed
from hangsafe._tensor.ops.questions import is_autocast_cpu_enabled as is_autocast_cpu_enabled
from hangsafe._tensor.ops.questions import is_autocast_enabled as is_autocast_enabled
from hangsafe._tensor.ops.questions import is_complex as is_complex
from hangsafe._tensor.ops.questions import is_floating_point as is_floating_point
from hangsafe._tensor.ops.questions import is_tensor as is_tensor
from hangsafe._tensor.ops.arithmetic import isclose as isclose
from hangsafe._tensor.ops.functions import isfinite as isfinite
from hangsafe._tensor.ops.sorting import isin as isin
from hangsafe._tensor.ops.functions import isinf as isinf
from hangsafe._tensor.ops.functions import isnan as isnan
from hangsafe._tensor.ops.formulas import isneginf as isneginf
from hangsafe._tensor.ops.formulas import isposinf as isposinf
from hangsafe._tensor.ops.contractions import kron as kron
from hangsafe._tensor.ops.sorting import kthvalue as kthvalue
from hangsafe._tensor.ops.normalization import layer_norm as layer_norm
from hangsafe._tensor.ops.arithmetic import le as le
from hangsafe._tensor.ops.formulas import lerp as lerp
from hangsafe._tensor.ops.arithmetic import lt as less
from hangsafe._tensor.ops.arithmetic import le as less_equal
from hangsafe._tensor.ops.creation import linspace as linspace
from hangsafe._tensor.ops.functions import log as log
from hangsafe._tensor.ops.functions import log10 as log10
from hangsafe._tensor.ops.functions import log1p as log1p
from hangsafe._tensor.ops.functions import log2 as log2
from hangsafe._tensor.ops.activations import log_softmax as log_softmax
from hangsafe._tensor.ops.formulas import logaddexp as logaddexp
from hangsafe._tensor.ops.formulas import logical_and as logical_and
from hangsafe._tensor.ops.formulas import logical_not as logical_not
from hangsafe._tensor.ops.formulas import logical_or as logical_or
from hangsafe._tensor.ops.formulas import logical_xor as logical_xor
from hangsafe._tensor.ops.formulas import logit as logit
from hangsafe._tensor.ops.creation import logspace as logspace
from hangsafe._tensor.ops.accumulating import logsumexp as logsumexp
from hangsafe._tensor.ops.arithmetic import lt as lt
from hangsafe._tensor.ops.arithmetic import masked_fill as masked_fill
from hangsafe._tensor.ops.scattering import masked_scatter as masked_scatter
from hangsafe._tensor.ops.scattering import masked_select as masked_select
from hangsafe._tensor.ops.products import matmul as matmul
from hangsafe._tensor.ops.reductions import max as max
from hangsafe._tensor.ops.arithmetic import maximum as maximum
from hangsafe._tensor.ops.reductions import mean as mean
from hangsafe._tensor.ops.sorting import median as median
from hangsafe._tensor.ops.rearranging import meshgrid as meshgrid
from hangsafe._tensor.ops.reductions import min as min
from hangsafe._tensor.ops.arithmetic import minimum as minimum
from hangsafe._tensor.ops.contractions import mm as mm
from hangsafe._tensor.ops.rearranging import movedim as moveaxis
from hangsafe._tensor.ops.rearranging import movedim as movedim
from hangsafe._tensor.ops.arithmetic import mul as mul
from hangsafe._tensor.ops.drawing import multinomial as multinomial
from hangsafe._tensor.ops.arithmetic import mul as multiply
from hangsafe._tensor.ops.contractions import mv as mv
from hangsafe._tensor.ops.formulas import nan_to_num as nan_to_num
from hangsafe._tensor.ops.accumulating import nanmean as nanmean
from hangsafe._tensor.ops.accumulating import nansum as nansum
from hangsafe._tensor.ops.shapes import narrow as narrow
from hangsafe._tensor.ops.arithmetic import ne as ne
from hangsafe._tensor.ops.functions import neg as neg
from hangsafe._tensor.ops.functions import neg as negative
from hangsafe._tensor.ops.scattering import nonzero as nonzero
from hangsafe._tensor.ops.reductions import norm as norm
from hangsafe._tensor.ops.drawing import normal as normal
from hangsafe._tensor.ops.arithmetic import ne as not_equal
from hangsafe._tensor.ops.questions import numel as numel
from hangsafe._tensor.ops.creation import ones as ones
from hangsafe._tensor.ops.creation import ones_like as ones_like
from hangsafe._tensor.ops.contractions import outer as outer
from hangsafe._tensor.ops.contractions import pairwise_distance as pairwise_distance
from hangsafe._tensor.ops.shapes import permute as permute
from hangsafe._tensor.ops.rearranging import pixel_shuffle as pixel_shuffle
from hangsafe._tensor.ops.rearranging import pixel_unshuffle as pixel_unshuffle
from hangsafe._tensor.ops.formulas import positive as positive
from hangsafe._tensor.ops.arithmetic import pow as pow
from hangsafe._tensor.ops.accumulating import prod as prod
from hangsafe._tensor.ops.questions import promote_types as promote_types
from hangsafe._tensor.ops.sorting import quantile as quantile
from hangsafe._tensor.ops.formulas import rad2deg as rad2deg
from hangsafe._tensor.ops.creation import rand as rand
from hangsafe._tensor.ops.creation import rand_like as rand_like
from hangsafe._tensor.ops.creation import randint as randint
from hangsafe._tensor.ops.drawing import randint_like as randint_like
from hangsafe._tensor.ops.creation import randn as randn
from hangsafe._tensor.ops.creation import randn_like as randn_like
from hangsafe._tensor.ops.creation import randperm as randperm
from hangsafe._tensor.ops.rearranging import ravel as ravel
from hangsafe._tensor.ops.functions import reciprocal as reciprocal
from hangsafe._tensor.ops.activations import relu as relu
from hangsafe._tensor.ops.activations import relu_ as relu_
from hangsafe._tensor.ops.arithmetic import remainder as remainder
from hangsafe._tensor.ops.sorting import repeat_interleave as repeat_interleave
from hangsafe._tensor.ops.shapes import reshape as reshape
from hangsafe._tensor.ops.normalization import rms_norm as rms_norm
from hangsafe._tensor.ops.rearranging import roll as roll
from hangsafe._tensor.ops.rearranging import rot90 as rot90
from hangsafe._tensor.ops.functions import round as round
from hangsafe._tensor.ops.functions import rsqrt as rsqrt
from hangsafe._tensor.ops.formulas import rsub as rsub
from hangsafe._tensor.ops.creation import scalar_tensor as scalar_tensor
from hangsafe._tensor.ops.scattering import scatter as scatter
from hangsafe._tensor.ops.scattering import scatter_add as scatter_add
from hangsafe._tensor.ops.scattering import scatter_reduce as scatter_reduce
from hangsafe._tensor.ops.sorting import searchsorted as searchsorted
from hangsafe._tensor.ops.rearranging import select as select
from hangsafe._tensor.ops.questions import set_default_dtype as set_default_dtype
from hangsafe._tensor.ops.questions import set_float32_matmul_precision as set_float32_matmul_precision
from hangsafe._tensor.ops.questions import set_num_threads as set_num_threads
from hangsafe._tensor.ops.questions import set_rng_state as set_rng_state
from hangsafe._tensor.ops.functions import sigmoid as sigmoid
from hangsafe._tensor.ops.functions import sign as sign
from hangsafe._tensor.ops.formulas import signbit as signbit
from hangsafe._tensor.ops.functions import sin as sin
from hangsafe._tensor.ops.formulas import sinc as sinc
from hangsafe._tensor.ops.formulas import sinh as sinh
from hangsafe._tensor.ops.activations import softmax as softmax
from hangsafe._tensor.ops.sorting import sort as sort
from hangsafe._tensor.ops.shapes import split as split
from hangsafe._tensor.ops.rearranging import split_with_sizes as split_with_sizes
from hangsafe._tensor.ops.functions import sqrt as sqrt
from hangsafe._tensor.ops.arithmetic import square as square
from hangsafe._tensor.ops.shapes import squeeze as squeeze
from hangsafe._tensor.ops.shapes import stack as stack
from hangsafe._tensor.ops.reductions import std as std
from hangsafe._tensor.ops.accumulating import std_mean as std_mean
from hangsafe._tensor.ops.arithmetic import sub as sub
from hangsafe._tensor.ops.arithmetic import sub as subtract
from hangsafe._tensor.ops.reductions import sum as sum
from hangsafe._tensor.ops.shapes import transpose as swapaxes
from hangsafe._tensor.ops.shapes import transpose as swapdims
from hangsafe._tensor.ops.shapes import t as t
from hangsafe._tensor.ops.scattering import take as take
from hangsafe._tensor.ops.scattering import take_along_dim as take_along_dim
from hangsafe._tensor.ops.formulas import tan as tan
from hangsafe._tensor.ops.functions import tanh as tanh
from hangsafe._tensor.ops.creation import tensor as tensor
from hangsafe._tensor.ops.rearranging import tensor_split as tensor_split
from hangsafe._tensor.ops.contractions import tensordot as tensordot
from hangsafe._tensor.ops.rearranging import tile as tile
from hangsafe._tensor.ops.sorting import topk as topk
from hangsafe._tensor.ops.accumulating import trace as trace
from hangsafe._tensor.ops.shapes import transpose as transpose
from hangsafe._tensor.ops.rearranging import tril as tril
from hangsafe._tensor.ops.rearranging import tril_indices as tril_indices
from hangsafe._tensor.ops.rearranging import triu as triu
from hangsafe._tensor.ops.rearranging import triu_indices as triu_indices
from hangsafe._tensor.ops.arithmetic import div as true_divide
from hangsafe._tensor.ops.formulas import trunc as trunc
from hangsafe._tensor.ops.shapes import unbind as unbind
from hangsafe._tensor.ops.rearranging import unflatten as unflatten
from hangsafe._tensor.ops.sorting import unique as unique
from hangsafe._tensor.ops.sorting import unique_consecutive as unique_consecutive
from hangsafe._tensor.ops.shapes import unsqueeze as unsqueeze
from hangsafe._tensor.ops.questions import use_deterministic_algorithms as use_deterministic_algorithms
from hangsafe._tensor.ops.reductions import var as var
from hangsafe._tensor.ops.accumulating import var_mean as var_mean
from hangsafe._tensor.ops.rearranging import vstack as vstack
from hangsafe._tensor.ops.arithmetic import where as where
from hangsafe._tensor.ops.formulas import xlogy as xlogy
from hangsafe._tensor.ops.creation import zeros as zeros
from hangsafe._tensor.ops.creation import zeros_like as zeros_like

__all__ = [
    "abs",
    "acos",
    "acosh",
    "add",
    "addcdiv",
    "addcmul",
    "addmm",
    "all",
    "allclose",
    "amax",
    "amin",
    "aminmax",
    "any",
    "arange",
    "arccos",
    "arccosh",
    "arcsin",
    "arcsinh",
    "arctan",
    "arctan2",
    "arctanh",
    "are_deterministic_algorithms_enabled",
    "argmax",
    "argmin",
    "argsort",
    "argwhere",
    "as_strided",
    "as_tensor",
    "asin",
    "asinh",
    "atan",
    "atan2",
    "atanh",
    "atleast_1d",
    "atleast_2d",
    "atleast_3d",
    "baddbmm",
    "bernoulli",
    "bincount",
    "bitwise_and",
    "bitwise_left_shift",
    "bitwise_not",
    "bitwise_or",
    "bitwise_right_shift",
    "bitwise_xor",
    "block_diag",
    "bmm",
    "broadcast_shapes",
    "broadcast_tensors",
    "broadcast_to",
    "bucketize",
    "cartesian_prod",
    "cat",
    "cdist",
    "ceil",
    "channel_shuffle",
    "chunk",
    "clamp",
    "clamp_max",
    "clamp_min",
    "clip",
    "clone",
    "column_stack",
    "concat",
    "concatenate",
    "copysign",
    "cos",
    "cosh",
    "cosine_similarity",
    "count_nonzero",
    "cross",
    "cummax",
    "cummin",
    "cumprod",
    "cumsum",
    "deg2rad",
    "detach",
    "diag",
    "diag_embed",
    "diagonal",
    "diff",
    "div",
    "divide",
    "dot",
    "dstack",
    "einsum",
    "empty",
    "empty_like",
    "eq",
    "equal",
    "erf",
    "erfc",
    "erfinv",
    "exp",
    "exp2",
    "expm1",
    "eye",
    "fix",
    "flatten",
    "flip",
    "fliplr",
    "flipud",
    "floor",
    "floor_divide",
    "fmax",
    "fmin",
    "fmod",
    "frac",
    "from_dlpack",
    "from_numpy",
    "full",
    "full_like",
    "gather",
    "ge",
    "ger",
    "get_autocast_cpu_dtype",
    "get_autocast_dtype",
    "get_autocast_gpu_dtype",
    "get_default_device",
    "get_default_dtype",
    "get_num_threads",
    "get_rng_state",
    "greater",
    "greater_equal",
    "group_norm",
    "gt",
    "histc",
    "hstack",
    "hypot",
    "index_add",
    "index_copy",
    "index_fill",
    "index_put",
    "index_select",
    "initial_seed",
    "is_autocast_cpu_enabled",
    "is_autocast_enabled",
    "is_complex",
    "is_floating_point",
    "is_tensor",
    "isclose",
    "isfinite",
    "isin",
    "isinf",
    "isnan",
    "isneginf",
    "isposinf",
    "kron",
    "kthvalue",
    "layer_norm",
    "le",
    "lerp",
    "less",
    "less_equal",
    "linspace",
    "log",
    "log10",
    "log1p",
    "log2",
    "log_softmax",
    "logaddexp",
    "logical_and",
    "logical_not",
    "logical_or",
    "logical_xor",
    "logit",
    "logspace",
    "logsumexp",
    "lt",
    "masked_fill",
    "masked_scatter",
    "masked_select",
    "matmul",
    "max",
    "maximum",
    "mean",
    "median",
    "meshgrid",
    "min",
    "minimum",
    "mm",
    "moveaxis",
    "movedim",
    "mul",
    "multinomial",
    "multiply",
    "mv",
    "nan_to_num",
    "nanmean",
    "nansum",
    "narrow",
    "ne",
    "neg",
    "negative",
    "nonzero",
    "norm",
    "normal",
    "not_equal",
    "numel",
    "ones",
    "ones_like",
    "outer",
    "pairwise_distance",
    "permute",
    "pixel_shuffle",
    "pixel_unshuffle",
    "positive",
    "pow",
    "prod",
    "promote_types",
    "quantile",
    "rad2deg",
    "rand",
    "rand_like",
    "randint",
    "randint_like",
    "randn",
    "randn_like",
    "randperm",
    "ravel",
    "reciprocal",
    "relu",
    "relu_",
    "remainder",
    "repeat_interleave",
    "reshape",
    "rms_norm",
    "roll",
    "rot90",
    "round",
    "rsqrt",
    "rsub",
    "scalar_tensor",
    "scatter",
    "scatter_add",
    "scatter_reduce",
    "searchsorted",
    "select",
    "set_default_dtype",
    "set_float32_matmul_precision",
    "set_num_threads",
    "set_rng_state",
    "sigmoid",
    "sign",
    "signbit",
    "sin",
    "sinc",
    "sinh",
    "softmax",
    "sort",
    "split",
    "split_with_sizes",
    "sqrt",
    "square",
    "squeeze",
    "stack",
    "std",
    "std_mean",
    "sub",
    "subtract",
    "sum",
    "swapaxes",
    "swapdims",
    "t",
    "take",
    "take_along_dim",
    "tan",
    "tanh",
    "tensor",
    "tensor_split",
    "tensordot",
    "tile",
    "topk",
    "trace",
    "transpose",
    "tril",
    "tril_indices",
    "triu",
    "triu_indices",
    "true_divide",
    "trunc",
    "unbind",
    "unflatten",
    "unique",
    "unique_consecutive",
    "unsqueeze",
    "use_deterministic_algorithms",
    "var",
    "var_mean",
    "vstack",
    "where",
    "xlogy",
    "zeros",
    "zeros_like",
]
