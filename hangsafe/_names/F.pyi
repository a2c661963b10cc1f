# Written by `make names`. Do not edit.
from hangsafe._tensor.ops import activations as _activations
from hangsafe._tensor.ops import convolution as _convolution
from hangsafe._tensor.ops import functions as _functions
from hangsafe._tensor.ops import losses as _losses
from hangsafe._tensor.ops import norm as _norm
from hangsafe._tensor.ops import pooling as _pooling
from hangsafe._tensor.ops import products as _products

adaptive_avg_pool2d = _pooling.adaptive_avg_pool2d
adaptive_max_pool2d = _pooling.adaptive_max_pool2d
avg_pool2d = _pooling.avg_pool2d
batch_norm = _norm.batch_norm
conv2d = _convolution.conv2d
cross_entropy = _losses.cross_entropy
dropout = _activations.dropout
dropout2d = _activations.dropout2d
elu = _activations.elu
gelu = _activations.gelu
hardsigmoid = _activations.hardsigmoid
hardswish = _activations.hardswish
hardtanh = _activations.hardtanh
interpolate = _pooling.interpolate
leaky_relu = _activations.leaky_relu
linear = _products.linear
log_softmax = _activations.log_softmax
max_pool2d = _pooling.max_pool2d
mish = _activations.mish
mse_loss = _losses.mse_loss
nll_loss = _losses.nll_loss
one_hot = _losses.one_hot
pad = _convolution.pad
relu = _activations.relu
relu6 = _activations.relu6
sigmoid = _functions.sigmoid
silu = _activations.silu
softmax = _activations.softmax
softplus = _activations.softplus
tanh = _functions.tanh
