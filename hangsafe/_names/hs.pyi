# Written by `make names`. Do not edit.
from hangsafe._tensor.ops import activations as _activations
from hangsafe._tensor.ops import arithmetic as _arithmetic
from hangsafe._tensor.ops import convert as _convert
from hangsafe._tensor.ops import creation as _creation
from hangsafe._tensor.ops import functions as _functions
from hangsafe._tensor.ops import indexing as _indexing
from hangsafe._tensor.ops import interop as _interop
from hangsafe._tensor.ops import products as _products
from hangsafe._tensor.ops import reductions as _reductions
from hangsafe._tensor.ops import shapes as _shapes

abs = _functions.abs
add = _arithmetic.add
all = _reductions.all
allclose = _arithmetic.allclose
amax = _reductions.amax
amin = _reductions.amin
any = _reductions.any
arange = _creation.arange
argmax = _reductions.argmax
argmin = _reductions.argmin
as_tensor = _creation.as_tensor
cat = _shapes.cat
ceil = _functions.ceil
chunk = _shapes.chunk
clamp = _arithmetic.clamp
clone = _convert.clone
cos = _functions.cos
div = _arithmetic.div
empty = _creation.empty
empty_like = _creation.empty_like
eq = _arithmetic.eq
equal = _arithmetic.equal
exp = _functions.exp
flatten = _shapes.flatten
flip = _shapes.flip
floor = _functions.floor
from_dlpack = _interop.from_dlpack
from_numpy = _creation.from_numpy
full = _creation.full
full_like = _creation.full_like
gather = _indexing.gather
ge = _arithmetic.ge
gt = _arithmetic.gt
index_select = _indexing.index_select
isclose = _arithmetic.isclose
isfinite = _functions.isfinite
isinf = _functions.isinf
isnan = _functions.isnan
le = _arithmetic.le
log = _functions.log
log1p = _functions.log1p
log_softmax = _activations.log_softmax
lt = _arithmetic.lt
matmul = _products.matmul
max = _reductions.max
maximum = _arithmetic.maximum
mean = _reductions.mean
min = _reductions.min
minimum = _arithmetic.minimum
mul = _arithmetic.mul
narrow = _shapes.narrow
ne = _arithmetic.ne
neg = _functions.neg
norm = _reductions.norm
ones = _creation.ones
ones_like = _creation.ones_like
permute = _shapes.permute
pow = _arithmetic.pow
rand = _creation.rand
rand_like = _creation.rand_like
randint = _creation.randint
randn = _creation.randn
randn_like = _creation.randn_like
randperm = _creation.randperm
reciprocal = _functions.reciprocal
relu = _activations.relu
remainder = _arithmetic.remainder
reshape = _shapes.reshape
round = _functions.round
rsqrt = _functions.rsqrt
sigmoid = _functions.sigmoid
sign = _functions.sign
sin = _functions.sin
softmax = _activations.softmax
split = _shapes.split
sqrt = _functions.sqrt
square = _arithmetic.square
squeeze = _shapes.squeeze
stack = _shapes.stack
std = _reductions.std
sub = _arithmetic.sub
sum = _reductions.sum
tanh = _functions.tanh
tensor = _creation.tensor
topk = _reductions.topk
transpose = _shapes.transpose
unbind = _shapes.unbind
unsqueeze = _shapes.unsqueeze
var = _reductions.var
where = _arithmetic.where
zeros = _creation.zeros
zeros_like = _creation.zeros_like
