import inspect

import numpy as np
import pytest
import torch

import hangsafe as hs
from hangsafe import nn
from tests.nn.pairs import assert_close, assert_same_state, pair

IMAGES = (3, 6, 9, 7)
ACTIVATIONS = "ReLU ReLU6 LeakyReLU ELU GELU SiLU Mish Sigmoid Tanh Hardsigmoid Hardswish Hardtanh Softplus".split()
ACTIVATIONS += "CELU SELU LogSigmoid Softsign Tanhshrink Hardshrink Softshrink PReLU".split()
LINES, VOLUMES = (3, 6, 9), (2, 4, 3, 5, 4)
LAYERS = [
    *((name, (), {}, (5, 7)) for name in ACTIVATIONS),
    ("LeakyReLU", (0.3,), {}, (5, 7)),
    ("ELU", (0.5,), {}, (5, 7)),
    ("GELU", ("tanh",), {}, (5, 7)),
    ("Hardtanh", (-2, 0.5), {}, (5, 7)),
    ("Softplus", (2, 3), {}, (5, 7)),
    ("Softmax", (1,), {}, IMAGES),
    ("LogSoftmax", (-1,), {}, (5, 7)),
    ("Identity", (3,), {"unused": 1}, (5, 7)),
    ("Flatten", (), {}, IMAGES),
    ("Flatten", (0, 2), {}, IMAGES),
    ("Linear", (7, 3), {}, (5, 7)),
    ("Linear", (7, 3), {"bias": False}, IMAGES),
    ("Conv2d", (6, 5, 3), {}, IMAGES),
    ("Conv2d", (6, 9, (3, 2), (2, 1), (1, 2), (1, 2), 3, False), {}, IMAGES),
    ("Conv2d", (6, 4, 3), {"padding": "same", "dilation": 2}, IMAGES),
    ("BatchNorm2d", (6,), {}, IMAGES),
    ("BatchNorm2d", (6, 0.1, None), {}, IMAGES),
    ("BatchNorm2d", (6,), {"affine": False, "momentum": 0.5}, IMAGES),
    ("BatchNorm2d", (6,), {"track_running_stats": False}, IMAGES),
    ("BatchNorm1d", (7,), {}, (5, 7)),
    ("BatchNorm1d", (7,), {}, (5, 7, 3)),
    ("MaxPool2d", (2,), {}, IMAGES),
    ("MaxPool2d", (3, 2, 1), {"ceil_mode": True}, IMAGES),
    ("AvgPool2d", (2,), {"ceil_mode": True}, IMAGES),
    ("AvgPool2d", (3, 2, 1), {"count_include_pad": False}, IMAGES),
    ("AdaptiveAvgPool2d", (1,), {}, IMAGES),
    ("AdaptiveAvgPool2d", ((4, None),), {}, IMAGES),
    ("AdaptiveMaxPool2d", (3,), {}, IMAGES),
    ("Upsample", (), {"scale_factor": 2}, IMAGES),
    ("Upsample", ((5, 12),), {"mode": "bilinear", "align_corners": True}, IMAGES),
    ("GLU", (1,), {}, IMAGES),
    ("Threshold", (0.5, -1), {}, (5, 7)),
    ("Softmin", (1,), {}, IMAGES),
    ("Unflatten", (1, (2, 3)), {}, IMAGES),
    ("Conv1d", (6, 4, 3, 2, 1), {"padding_mode": "circular"}, LINES),
    ("Conv2d", (6, 4, (2, 3)), {"padding": "same", "padding_mode": "reflect"}, IMAGES),
    ("Conv3d", (4, 2, 2), {"padding": "same"}, VOLUMES),
    ("ConvTranspose1d", (6, 4, 3, 2), {}, LINES),
    ("ConvTranspose2d", (6, 4, 4, 2, 1, 1, 2), {}, IMAGES),
    ("ConvTranspose3d", (4, 2, 2, 2), {}, VOLUMES),
    ("BatchNorm3d", (4,), {}, VOLUMES),
    ("InstanceNorm1d", (3,), {}, (3, 7)),
    ("InstanceNorm2d", (6,), {"affine": True, "track_running_stats": True}, IMAGES),
    ("LayerNorm", ((9, 7),), {}, IMAGES),
    ("LayerNorm", (7,), {"bias": False}, IMAGES),
    ("RMSNorm", (7,), {}, IMAGES),
    ("GroupNorm", (3, 6), {}, IMAGES),
    ("LocalResponseNorm", (2, 0.1), {}, IMAGES),
    ("MaxPool1d", (3, 2, 1, 1, False, True), {}, LINES),
    ("MaxPool3d", (2,), {}, VOLUMES),
    ("AvgPool1d", (2,), {}, LINES),
    ("AvgPool3d", (2, 1, 1), {"divisor_override": 3}, VOLUMES),
    ("AdaptiveAvgPool1d", (4,), {}, LINES),
    ("AdaptiveMaxPool3d", (2,), {}, VOLUMES),
    ("UpsamplingBilinear2d", (11,), {}, IMAGES),
    ("PixelShuffle", (2,), {}, (2, 8, 3, 3)),
    ("ChannelShuffle", (2,), {}, IMAGES),
    ("Unfold", (3,), {"stride": 2}, IMAGES),
    ("ZeroPad2d", ((1, 0, 2, 3),), {}, IMAGES),
    ("ConstantPad1d", (2, 1.5), {}, LINES),
    ("ReflectionPad2d", (2,), {}, IMAGES),
    ("ReplicationPad3d", (1,), {}, VOLUMES),
    ("TransformerEncoderLayer", (8, 2, 16, 0.0), {}, (5, 3, 8)),
    ("TransformerEncoderLayer", (8, 2, 16, 0.0, "gelu"), {"norm_first": True, "batch_first": True}, (5, 3, 8)),
    ("Dropout", (0.0,), {}, IMAGES),
    ("Dropout2d", (0.0,), {}, IMAGES),
]
OTHERS = ["Embedding", "MultiheadAttention", "Transformer", *(name for name in nn.__all__ if name.endswith("Loss"))]


@pytest.mark.parametrize(("name", "args", "options", "shape"), LAYERS, ids=[case[0] for case in LAYERS])
def test_layer_matches_pytorch(name, args, options, shape, device):
    ours, theirs = pair(lambda nn: getattr(nn, name)(*args, **options), device)
    random = np.random.default_rng(0)
    for training in (True, True, False):
        values = 3 * random.standard_normal(shape)
        x, torch_x = hs.tensor(values, device=device, requires_grad=True), torch.tensor(values, requires_grad=True)
        y, torch_y = ours.train(training)(x), theirs.train(training)(torch_x)
        weights = random.standard_normal(y.shape)
        (y * hs.tensor(weights, device=device)).sum().backward()
        (torch_y * torch.tensor(weights)).sum().backward()
        assert_close(y, torch_y)
        assert_close(x.grad, torch_x.grad)
        for parameter, expected in zip(ours.parameters(), theirs.parameters(), strict=True):
            assert_close(parameter.grad, expected.grad)
        assert_same_state(ours, theirs)
    assert repr(ours).startswith(f"{name}(")


@pytest.mark.parametrize("name", sorted({case[0] for case in LAYERS} | set(OTHERS)))
def test_arguments_have_pytorchs_order_and_defaults(name):
    ours, theirs = (inspect.signature(getattr(library, name).__init__).parameters for library in (nn, torch.nn))
    for position, (key, argument) in enumerate(list(ours.items())[: len(theirs)]):  # ours may have more
        if argument.kind is argument.POSITIONAL_OR_KEYWORD and key != "self":
            assert list(theirs)[position] == key
        if argument.default is not argument.empty and key != "activation":
            assert argument.default == theirs[key].default


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_losses_match_pytorch(reduction, device):
    logits, other = np.random.default_rng(0).standard_normal((2, 5, 3))
    labels, weight = np.array([0, 2, 1, 9, 2]), np.array([0.5, 1.0, 2.0])
    options = {"ignore_index": 9, "reduction": reduction, "label_smoothing": 0.2}
    ours = nn.CrossEntropyLoss(hs.tensor(weight), **options).to(device)
    theirs = torch.nn.CrossEntropyLoss(torch.tensor(weight), **options)
    x, torch_x = hs.tensor(logits, device=device), torch.tensor(logits)
    assert_close(ours(x, hs.tensor(labels, device=device)), theirs(torch_x, torch.tensor(labels)))
    for name in "MSE L1 SmoothL1 Huber BCE BCEWithLogits KLDiv".split():
        ours, theirs = (getattr(library, f"{name}Loss")(reduction=reduction) for library in (nn, torch.nn))
        assert_close(
            ours(x.sigmoid(), hs.tensor(other, device=device).sigmoid()),
            theirs(torch_x.sigmoid(), torch.tensor(other).sigmoid()),
        )


def _compare(ours, theirs, device, *arrays, **options):
    """The results and the parameters' gradients. NumPy arrays become tensors, and the same array the same tensor."""
    results = []
    for module, library, place in ((ours, hs, device), (theirs, torch, "cpu")):
        given = [*arrays, *options.values()]
        made = {id(each): library.tensor(each, device=place) for each in given if isinstance(each, np.ndarray)}
        out = module(
            *[made[id(each)] for each in arrays], **{key: made.get(id(each), each) for key, each in options.items()}
        )
        out = [each for each in (out if isinstance(out, tuple) else [out]) if each is not None]
        sum(each.sin().sum() for each in out).backward()
        results.append(out + [parameter.grad for _, parameter in sorted(module.named_parameters())])
    for got, expected in zip(*results, strict=True):
        assert_close(got, expected)


SEQUENCE, MEMORY = np.random.default_rng(0).standard_normal((4, 2, 8)), np.random.default_rng(1).random((5, 2, 8))
LATER, PADDING = np.triu(np.ones((4, 4), bool), 1), np.arange(5) > np.array([[2], [4]])


@pytest.mark.parametrize("need_weights", [True, False])
@pytest.mark.parametrize(
    ("built", "inputs", "called"),
    [
        ({}, [SEQUENCE] * 3, {"attn_mask": LATER, "is_causal": True}),
        ({"batch_first": True, "bias": False}, [SEQUENCE] * 3, {"attn_mask": MEMORY.ravel()[:32].reshape(8, 2, 2)}),
        ({"add_bias_kv": True, "add_zero_attn": True}, [SEQUENCE, MEMORY, MEMORY], {"key_padding_mask": PADDING}),
        ({"kdim": 3, "vdim": 6}, [SEQUENCE, MEMORY[..., :3], MEMORY[..., :6]], {"average_attn_weights": False}),
        ({}, [SEQUENCE[:, 0], MEMORY[:, 0], MEMORY[:, 1]], {"key_padding_mask": PADDING[0]}),
    ],
)
def test_multi_head_attention_matches_pytorch(built, inputs, called, need_weights, device):
    ours, theirs = pair(lambda nn: nn.MultiheadAttention(8, 2, **built), device)
    _compare(ours, theirs, device, *inputs, **called, need_weights=need_weights)


@pytest.mark.filterwarnings("ignore:enable_nested_tensor")
def test_the_transformer_matches_pytorch(device):
    ours, theirs = pair(lambda nn: nn.Transformer(8, 2, 2, 2, 16, 0.0), device)
    assert_same_state(ours, theirs)
    later = ours.generate_square_subsequent_mask(4, dtype=hs.float64).numpy()
    padding = {"src_key_padding_mask": PADDING, "memory_key_padding_mask": PADDING}
    _compare(ours, theirs, device, MEMORY, SEQUENCE, tgt_mask=later, **padding)


def test_an_embeddings_padding_row_starts_and_stays_zero(device):
    assert nn.Embedding(5, 3, -2, device=device).weight.abs().sum(1).nonzero().tolist() == [[0], [1], [2], [4]]
    _compare(*pair(lambda nn: nn.Embedding(5, 3, -2), device), device, np.array([[3, 0, 0], [4, 3, 1]]))


@pytest.mark.parametrize("layer", [nn.Dropout, nn.Dropout2d])
def test_dropout_acts_only_in_training(layer, device):
    hs.manual_seed(0)
    dropout, x = layer(0.75), hs.ones(40, 50, 2, 2, device=device)
    dropped = dropout(x).numpy()
    assert set(np.unique(dropped)) == {0, 4}
    assert (dropped == 0).mean() == pytest.approx(0.75, abs=0.05)
    assert (dropped == dropped[:, :, :1, :1]).all() == (layer is nn.Dropout2d)
    np.testing.assert_array_equal(dropout.eval()(x).numpy(), x.numpy())


@pytest.mark.parametrize("build", [lambda nn: nn.Linear(50, 400), lambda nn: nn.Conv2d(8, 400, 3, groups=2)])
def test_weights_start_as_in_pytorch(build):
    hs.manual_seed(0)
    torch.manual_seed(0)
    for ours, theirs in zip(build(nn).parameters(), build(torch.nn).parameters(), strict=True):
        assert ours.dtype is hs.float32
        assert ours.numpy().std() == pytest.approx(theirs.std().item(), rel=0.1)
        assert ours.numpy().max() == pytest.approx(theirs.max().item(), rel=0.05)


def test_convolution_weights_stay_channels_last(device):
    conv = nn.Conv2d(3, 4, 5).to(device)
    conv.load_state_dict({"weight": np.ones((4, 3, 5, 5)), "bias": np.ones(4)})
    assert conv.half().weight._array.strides == (75, 1, 15, 3)


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: nn.Conv2d(3, 4, 3, strides=2), TypeError, "strides.*stride"),
        (lambda: nn.BatchNorm2d(3, momentun=0.1), TypeError, "momentun.*momentum"),
        (lambda: nn.Conv2d(3, 4, 3, groups=2), ValueError, "3 input and 4 output.*groups=2"),
        (lambda: nn.Conv2d(3, 4, (3, 3, 3)), ValueError, "kernel_size"),
        (lambda: nn.Conv2d(3, 4, 3, stride=0), ValueError, "stride=0"),
        (lambda: nn.Conv2d(3, 4, 3, padding="sane"), ValueError, "sane.*same"),
        (lambda: nn.Conv2d(3, 4, 3, 2, "same"), ValueError, "stride=2"),
        (lambda: nn.Linear(64 / 2, 4), TypeError, "in_features=32.0.*integer"),
        (lambda: nn.Dropout(1.5), ValueError, "p=1.5"),
        (lambda: nn.MSELoss(reduction="means"), ValueError, "means.*mean"),
        (lambda: nn.BatchNorm2d(3)(hs.ones(2, 3)), ValueError, r"\(2, 3\).*\(N, C, H, W\)"),
        (lambda: nn.Parameter(np.ones(3)), TypeError, "ndarray.*tensor"),
    ],
)
def test_bad_input_is_named(build, error, message):
    with pytest.raises(error, match=message):
        build()
