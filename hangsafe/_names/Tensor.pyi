# Written by `make names`. Do not edit.
from hangsafe._tensor.ops import activations as _activations
from hangsafe._tensor.ops import arithmetic as _arithmetic
from hangsafe._tensor.ops import convert as _convert
from hangsafe._tensor.ops import functions as _functions
from hangsafe._tensor.ops import gradients as _gradients
from hangsafe._tensor.ops import indexing as _indexing
from hangsafe._tensor.ops import inplace as _inplace
from hangsafe._tensor.ops import interop as _interop
from hangsafe._tensor.ops import products as _products
from hangsafe._tensor.ops import reductions as _reductions
from hangsafe._tensor.ops import shapes as _shapes

class Exported:
    abs = _functions.abs
    add = _arithmetic.add
    add_ = _inplace.add_
    all = _reductions.all
    allclose = _arithmetic.allclose
    amax = _reductions.amax
    amin = _reductions.amin
    any = _reductions.any
    argmax = _reductions.argmax
    argmin = _reductions.argmin
    backward = _gradients.backward
    bitwise_and_ = _inplace.bitwise_and_
    bitwise_or_ = _inplace.bitwise_or_
    bitwise_xor_ = _inplace.bitwise_xor_
    ceil = _functions.ceil
    chunk = _shapes.chunk
    clamp = _arithmetic.clamp
    clamp_ = _inplace.clamp_
    clone = _convert.clone
    contiguous = _convert.contiguous
    copy_ = _inplace.copy_
    cos = _functions.cos
    cpu = _convert.cpu
    cuda = _convert.cuda
    detach = _convert.detach
    detach_ = _gradients.detach_
    div = _arithmetic.div
    div_ = _inplace.div_
    eq = _arithmetic.eq
    equal = _arithmetic.equal
    exp = _functions.exp
    expand = _shapes.expand
    expand_as = _shapes.expand_as
    fill_ = _inplace.fill_
    flatten = _shapes.flatten
    flip = _shapes.flip
    floor = _functions.floor
    floor_divide_ = _inplace.floor_divide_
    gather = _indexing.gather
    ge = _arithmetic.ge
    gt = _arithmetic.gt
    index_select = _indexing.index_select
    is_contiguous = _convert.is_contiguous
    isclose = _arithmetic.isclose
    isfinite = _functions.isfinite
    isinf = _functions.isinf
    isnan = _functions.isnan
    item = _interop.item
    le = _arithmetic.le
    log = _functions.log
    log1p = _functions.log1p
    log_softmax = _activations.log_softmax
    lt = _arithmetic.lt
    masked_fill = _arithmetic.masked_fill
    masked_fill_ = _inplace.masked_fill_
    matmul = _products.matmul
    max = _reductions.max
    maximum = _arithmetic.maximum
    mean = _reductions.mean
    min = _reductions.min
    minimum = _arithmetic.minimum
    mul = _arithmetic.mul
    mul_ = _inplace.mul_
    narrow = _shapes.narrow
    ne = _arithmetic.ne
    neg = _functions.neg
    norm = _reductions.norm
    normal_ = _inplace.normal_
    numpy = _interop.numpy
    permute = _shapes.permute
    pow = _arithmetic.pow
    pow_ = _inplace.pow_
    reciprocal = _functions.reciprocal
    register_hook = _gradients.register_hook
    register_post_accumulate_grad_hook = _gradients.register_post_accumulate_grad_hook
    relu = _activations.relu
    relu_ = _activations.relu_
    remainder = _arithmetic.remainder
    remainder_ = _inplace.remainder_
    repeat = _shapes.repeat
    reshape = _shapes.reshape
    retain_grad = _gradients.retain_grad
    round = _functions.round
    rsqrt = _functions.rsqrt
    sigmoid = _functions.sigmoid
    sign = _functions.sign
    sin = _functions.sin
    size = _shapes.size
    softmax = _activations.softmax
    split = _shapes.split
    sqrt = _functions.sqrt
    square = _arithmetic.square
    squeeze = _shapes.squeeze
    std = _reductions.std
    stride = _shapes.stride
    sub = _arithmetic.sub
    sub_ = _inplace.sub_
    sum = _reductions.sum
    t = _shapes.t
    tanh = _functions.tanh
    to = _convert.to
    tolist = _interop.tolist
    topk = _reductions.topk
    transpose = _shapes.transpose
    type_as = _convert.type_as
    unbind = _shapes.unbind
    uniform_ = _inplace.uniform_
    unsqueeze = _shapes.unsqueeze
    var = _reductions.var
    view = _shapes.view
    view_as = _shapes.view_as
    zero_ = _inplace.zero_
