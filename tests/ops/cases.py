"""A use of each op that is written in terms of others: a function of a library and tensors, and its inputs."""

import numpy as np

from tests.reference import Input, given, integers, uniform

UNIT, POSITIVE = Input((4, 5), uniform(-0.9, 0.9)), Input((4, 5), uniform(1.1, 4))
SHARES = Input((4, 5), uniform(0.05, 0.95))
IMAGES = Input((2, 4, 6, 5), layout="channels_last")


def index(shape, size):
    return Input(shape, integers(0, size), "int64")


def mask(*shape):
    return Input(shape, integers(0, 2), "bool")


def distinct(*shape):
    """Up to 256 values that differ in every type, so that no result depends on how ties are broken."""
    return Input(shape, lambda rng, shape: rng.permutation(np.prod(shape)).reshape(shape) / 16 - 4)


def each(names, *args):
    """Calls several functions with the same arguments."""

    def call(m, *tensors):
        functions = [getattr(m.F if name[0] == "." else m, name.lstrip(".")) for name in names.split()]
        return [function(*tensors, *args) for function in functions]

    return call


ORDER = given([3, 0, 4], dtype="int64")
ROWS = given([[2, 0, 3], [1, 4, 0]], dtype="int64")
SIGNS = given([1.0, -1.0, -1.0, 1.0], grad=False)

FORMULAS = {
    "within-one": (each("tan asin acos atan sinh cosh asinh atanh erf erfc erfinv expm1 exp2 sinc"), UNIT),
    "above-one": (each("acosh log2 log10 deg2rad rad2deg trunc frac"), POSITIVE),
    "logit": (lambda m, x: m.logit(x, 0.125), SHARES),
    "pairs": (each("atan2 hypot logaddexp copysign fmax fmin fmod xlogy"), (4, 5), POSITIVE),
    "triples": (each("lerp addcmul addcdiv"), (4, 5), (5,), POSITIVE),
    "logic": (each("logical_and logical_or logical_xor"), mask(4, 5), Input((5,), grad=False)),
    "nan_to_num": (lambda m, x: m.nan_to_num(x, 2.0, 3.0, -4.0), given([np.nan, np.inf, -np.inf, 1.5])),
    "whole": (
        lambda m, a, b: (a << b, a >> b, m.div(a - 9, b + 1, rounding_mode="trunc")),
        index((9,), 20),
        index((9,), 5),
    ),
    "activations": (each(".celu .selu .logsigmoid .softsign .tanhshrink .hardshrink .softshrink .glu"), (4, 6)),
    "old-in-place": (lambda m, x: (m.F.elu_(x * 2), m.F.leaky_relu_(x * 2), (x * 2).fill_diagonal_(3)), (4, 5)),
    "linalg": (
        lambda m, x: (m.linalg.vector_norm(x, 3, (0, 2)), m.linalg.norm(x), m.linalg.norm(x, "fro", (1, 3))),
        IMAGES,
    ),
    "prelu": (each(".prelu"), IMAGES, (4,)),
    "in-place": (lambda m, x, y: (x * 2).lerp_(y, 0.25).clip_(max=1.0).tril_().sigmoid_(), (4, 5), (5,)),
}
REARRANGING = {
    "axes": (lambda m, x: (x.movedim((0, 3), (2, 0)), x.unflatten(2, (2, -1)), x.select(1, -1), x.mT), IMAGES),
    "roll": (lambda m, x: (x.roll((2, -1), (2, 3)), x.roll(7), x.rot90(3, (2, 3))), IMAGES),
    "repeats": (lambda m, x: (x.tile(2), x.repeat_interleave(2, 1)), IMAGES),
    "uneven-repeats": (lambda m, x, n: x.repeat_interleave(n, 1, output_size=7), (2, 3), ORDER),
    "split-and-join": (lambda m, x: (m.hstack(x.tensor_split(3)[1:]), m.vstack(x.tensor_split([1, 3]))), (4, 5)),
    "blocks": (lambda m, x, y: (m.block_diag(x, y), m.dstack([x, x]), *x.split_with_sizes([1, 3])), (4, 5), (2,)),
    "logspace": (lambda m, x: m.logspace(-1, 2, 7, 2, dtype=x.dtype, device=x.device), (1,)),
    "meshgrid": (lambda m, a, b: m.meshgrid(a, b, indexing="ij") + m.meshgrid([a, b], indexing="xy"), (3,), (4,)),
    "triangles": (lambda m, x: (x.tril(), x.triu(1), x.diagonal(-1, 3, 2), x[0, 0, 0].diag(2)), IMAGES),
    "windows": (lambda m, x: (x.unfold(2, 3, 2), x.contiguous().as_strided((3, 4), (2, 1))), IMAGES),
    "pixels": (lambda m, x: (m.F.pixel_shuffle(x, 2), m.F.pixel_unshuffle(x[..., 1:], 2)), IMAGES),
    "patches": (lambda m, x: m.F.fold(m.F.unfold(x, (3, 2), 2, 1, (2, 1)), (6, 5), (3, 2), 2, 1, (2, 1)), IMAGES),
    "padding": (
        lambda m, x: [m.F.pad(x, (2, 1, 3, -1), mode) for mode in ("reflect", "replicate", "circular")],
        IMAGES,
    ),
    "ranges": (lambda m, x: (m.linspace(-1, 2, 7, dtype=x.dtype, device=x.device), m.eye(2, 3, device=x.device)), (1,)),
}
POSITIONS = {
    "scatter": (lambda m, x, at, y: (x.scatter(1, at, y), x.scatter(1, at, 2.5)), (4, 5), ROWS, (2, 3)),
    "scatter_add": (lambda m, x, at, y: x.scatter_add(0, at, y), (4, 5), index((7, 5), 4), (7, 5)),
    "scatter_reduce": (
        lambda m, x, at, y: [
            x.scatter_reduce(0, at, y, how, include_self=how == "amax") for how in ("mean", "amax", "amin")
        ],
        (4, 5),
        index((7, 5), 4),
        distinct(7, 5),
    ),
    "slices": (
        lambda m, x, at, y: (x.index_add(1, at, y), x.index_copy(1, at, y), x.index_fill(1, at, 7)),
        (4, 5),
        ORDER,
        (4, 3),
    ),
    "index_put": (lambda m, x, at, y: [x.index_put((at,), y, adds) for adds in (False, True)], (5, 4), ORDER, (4,)),
    "masked_scatter": (each("masked_scatter"), (4, 5), mask(5), (20,)),
    "take": (lambda m, x, at: (x.take(at), x.take_along_dim(at[:1], 1)), (4, 5), ROWS),
    "embedding": (lambda m, at, table: m.F.embedding(at, table, 1), index((3, 7), 5), (5, 8)),
    "sort": (lambda m, x: (*x.sort(), *x.sort(0, True), *x.topk(3), *x.kthvalue(2, 0), *x.median(1)), distinct(5, 40)),
    "quantile": (lambda m, x: x.double().quantile(0.3, 1), distinct(5, 8)),
    "search": (
        lambda m, x, y: (m.searchsorted(x.sort()[0], y), m.bucketize(y, x.sort()[0], right=True), m.isin(y, x)),
        index((9,), 12),
        index((4, 5), 12),
    ),
    "running": (
        lambda m, x: (x.cumsum(1), x.cumprod(0), x.prod(1), x.diff(), *x.cummax(1)),
        Input((3, 11), uniform(0.5, 1.5)),
    ),
    "moments": (lambda m, x: (x.logsumexp((0, 2)), x.nanmean(1), *m.var_mean(x, 3), x[0, 0].double().trace()), IMAGES),
}
EQUATIONS = {
    "bhid,bhjd->bhij": [(2, 3, 4, 5), (2, 3, 6, 5)],
    "bts,bcs->bct": [(2, 3, 4), (2, 5, 4)],
    "...ij,jk": [(2, 3, 4), (4, 5)],
    "...i,...i->...": [(2, 1, 4), (3, 4)],
    "i, j -> j i": [(3,), (4,)],
    "iji->j": [(3, 2, 3)],
    "ab,bc,cd->da": [(2, 3), (3, 4), (4, 5)],
    "ij,kj->i": [(2, 1), (3, 4)],
}
PRODUCTS = {
    **{name: (lambda m, *xs, name=name: m.einsum(name, *xs), *shapes) for name, shapes in EQUATIONS.items()},
    "bmm": (lambda m, a, b, c: (a.bmm(b), m.baddbmm(c, a, b, beta=2, alpha=0.5)), (2, 3, 4), (2, 4, 5), (5,)),
    "mm": (
        lambda m, a, b: (a.mm(b), a.mv(b[:, 0]), a[0].outer(b[0]), m.tensordot(a, b, 1), m.kron(a, b)),
        (3, 4),
        (4, 5),
    ),
    "distances": (
        lambda m, a, b: (m.F.cosine_similarity(a, b), m.F.pairwise_distance(a, b), m.cross(a, b, 1)),
        (4, 3),
        (4, 3),
    ),
    "cdist": (lambda m, a, b: m.cdist(a.double(), b.double()), (4, 3), (5, 3)),
    "bilinear": (each(".bilinear"), (4, 3), (4, 2), (5, 3, 2), (5,)),
}
LAYERS = {
    "layer_norm": (lambda m, x, w, b: m.F.layer_norm(x, (6, 5), w, b), IMAGES, (6, 5), (6, 5)),
    "rms_norm": (lambda m, x, w: m.F.rms_norm(x, (5,), w, 1e-6), IMAGES, (5,)),
    "group_norm": (lambda m, x, w, b: m.F.group_norm(x, 2, w, b), IMAGES, (4,), (4,)),
    "other-norms": (
        lambda m, x: (m.F.instance_norm(x), m.F.normalize(x), m.F.local_response_norm(x.double(), 3, 0.5)),
        IMAGES,
    ),
    "conv1d": (lambda m, x, w, b: m.F.conv1d(x, w, b, 2, 1, 2, 2), (2, 4, 11), (6, 2, 3), (6,)),
    "conv3d": (
        lambda m, x, w, b: m.F.conv3d(x, w, b, (2, 1, 2), 1, (2, 1, 1), 2),
        (2, 4, 6, 4, 5),
        (6, 2, 2, 3, 2),
        (6,),
    ),
    "conv_transpose1d": (lambda m, x, w: m.F.conv_transpose1d(x, w, None, 1, 0, 1, 1, 2), (2, 4, 5), (4, 3, 3)),
    "conv_transpose2d": (lambda m, x, w, b: m.F.conv_transpose2d(x, w, b, 2, 1, (1, 0), 2), IMAGES, (4, 3, 4, 3), (6,)),
    "conv_transpose3d": (lambda m, x, w: m.F.conv_transpose3d(x, w, None, 2, 1, 1), (2, 4, 3, 2, 3), (4, 2, 3, 3, 2)),
    "pools-1d": (each(".max_pool1d .avg_pool1d .adaptive_avg_pool1d .adaptive_max_pool1d", 3), distinct(2, 3, 11)),
    "pools-3d": (
        lambda m, x: each(".max_pool3d .avg_pool3d .adaptive_avg_pool3d", (2, 1, 3))(m, x.double()),
        distinct(2, 2, 5, 3, 4),
    ),
    "lp_pool": (lambda m, x: m.F.lp_pool2d(x, 2, (3, 2)), IMAGES),
    "upsample": (each(".upsample .upsample_nearest .upsample_bilinear", (9, 7)), IMAGES),
    "pool-indices": (
        lambda m, x: (*m.F.max_pool2d(x, 3, 2, 1, 1, True, True), *m.F.adaptive_max_pool2d(x, 4, True)),
        distinct(2, 3, 6, 5),
    ),
    "unpool": (lambda m, x: m.F.max_unpool2d(*m.F.max_pool2d(x, 2, return_indices=True), 2), distinct(2, 3, 6, 4)),
    "resizing": (
        lambda m, x: [m.F.interpolate(x, (9, 3), mode=mode) for mode in ("bicubic", "area", "nearest-exact")],
        IMAGES,
    ),
    "antialias": (
        lambda m, x: [
            m.F.interpolate(x.double(), (2, 7), mode=mode, antialias=True) for mode in ("bilinear", "bicubic")
        ],
        IMAGES,
    ),
    "resizing-1d-3d": (
        lambda m, x: (
            m.F.interpolate(x[0], 8, mode="linear"),
            m.F.interpolate(x[None], scale_factor=1.5, mode="trilinear"),
        ),
        IMAGES,
    ),
    "grid_sample": (
        lambda m, x, grid: [
            m.F.grid_sample(x.double(), grid.double(), *how)
            for how in (("bilinear", "zeros", False), ("bicubic", "reflection", True))
        ],
        IMAGES,
        Input((2, 3, 4, 2), uniform(-1.3, 1.3)),
    ),
    "affine_grid": (lambda m, theta: m.F.affine_grid(theta, (2, 1, 3, 4), False), (2, 2, 3)),
}
LOSSES = {
    "regression": (each(".l1_loss .smooth_l1_loss .huber_loss .binary_cross_entropy_with_logits"), (4, 5), SHARES),
    "binary": (
        lambda m, x, y, w: m.F.binary_cross_entropy(x, y, w, reduction="sum"),
        SHARES,
        SHARES,
        Input((5,), grad=False),
    ),
    "signs": (each(".multilabel_soft_margin_loss .hinge_embedding_loss"), (4,), SIGNS),
    "kl_div": (lambda m, x, y: m.F.kl_div(x, y, reduction="batchmean"), (4, 5), SHARES),
    "margins": (
        lambda m, a, b, y: (
            m.F.cosine_embedding_loss(a, b, y),
            m.F.margin_ranking_loss(a[:, 0], b[:, 0], y),
            m.F.triplet_margin_loss(a, b, -b),
        ),
        (4, 5),
        (4, 5),
        SIGNS,
    ),
}


def _attend(**options):
    return lambda m, *tensors: m.F.scaled_dot_product_attention(*tensors, **options)


def _from_one_projection(m, x):
    q, k, v = (part.unflatten(2, (3, 16)).transpose(1, 2) for part in x.chunk(3, 2))
    return m.F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)


HEADS = (2, 4, 13, 16), (2, 4, 21, 16), (2, 4, 21, 8)
PADDED = given(np.arange(21) >= np.reshape([3, 21], (2, 1, 1, 1)), dtype="bool")  # the second sample has no keys
ATTENTION = {
    "attention": (_attend(scale=0.3), *HEADS),
    "attention-causal": (_attend(is_causal=True), *HEADS),
    "attention-split": (_from_one_projection, (2, 37, 144)),
    "attention-grouped": (_attend(enable_gqa=True), HEADS[0], (2, 2, 21, 16), (2, 2, 21, 16)),
    "attention-mask": (_attend(), *HEADS, mask(13, 21)),
    "attention-padding": (_attend(), *HEADS, PADDED),
    "attention-bias": (_attend(), *HEADS, Input((4, 13, 21), grad=False)),
    "attention-learnt-bias": (_attend(), *HEADS, (4, 13, 21)),
    "attention-odd-sizes": (_attend(), (3, 1, 5), (1, 7, 5), (3, 7, 2)),
}
ALL = FORMULAS | REARRANGING | POSITIONS | PRODUCTS | LAYERS | LOSSES | ATTENTION
