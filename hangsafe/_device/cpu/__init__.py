"""The CPU back end, on NumPy. Each op family is a module of functions whose first argument is the back end."""

from __future__ import annotations

from hangsafe._device.cpu import (
    batch_norm,
    convolution,
    elementwise,
    indexing,
    linear,
    loss,
    memory,
    optimizer,
    pooling,
    reduction,
    resizing,
    sampling,
)
from hangsafe._device.interface import Backend


class CpuBackend:
    type = "cpu"
    index: int | None = None

    empty = memory.empty
    from_host = memory.from_host
    to_host = memory.to_host
    mirror = memory.mirror
    to_dlpack = memory.to_dlpack
    from_dlpack = memory.from_dlpack

    map = elementwise.map
    reduce = reduction.reduce
    matmul = linear.matmul
    gather = indexing.gather
    scatter_add = indexing.scatter_add
    last_mentions = indexing.last_mentions
    count_up = indexing.count_up
    argsort = indexing.argsort

    manual_seed = sampling.manual_seed
    get_random_state = sampling.get_random_state
    set_random_state = sampling.set_random_state
    random = sampling.random
    dropout = sampling.dropout
    dropout_backward = sampling.dropout_backward

    conv2d = convolution.conv2d
    conv2d_input_gradient = convolution.conv2d_input_gradient
    conv2d_weight_gradient = convolution.conv2d_weight_gradient

    batch_norm_statistics = batch_norm.batch_norm_statistics
    batch_norm_apply = batch_norm.batch_norm_apply
    batch_norm_sums = batch_norm.batch_norm_sums
    batch_norm_input_gradient = batch_norm.batch_norm_input_gradient

    max_pool2d = pooling.max_pool2d
    max_pool2d_backward = pooling.max_pool2d_backward
    pooled_norm_input_gradient = pooling.pooled_norm_input_gradient
    avg_pool2d = pooling.avg_pool2d
    avg_pool2d_backward = pooling.avg_pool2d_backward
    resize = resizing.resize
    resize_backward = resizing.resize_backward

    cross_entropy = loss.cross_entropy
    cross_entropy_backward = loss.cross_entropy_backward

    optimize = optimizer.optimize
    total_norm = optimizer.total_norm
    scale_all = optimizer.scale_all

    def attention(self, *args: object, **kwargs: object) -> None:
        """NumPy could do no better than the plain form."""

    def __repr__(self) -> str:
        return "cpu"


backend: Backend = CpuBackend()
