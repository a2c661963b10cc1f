import copy
import pickle
import subprocess
import sys
import weakref

import numpy as np
import pytest
import torch

import hangsafe as hs
from hangsafe._tensor.ops.inplace import overwriting
from hangsafe.nn import functional as F
from tests import names
from tests.calls import backend_calls
from tests.nn.guards import record, still_holds


class Tagged(hs.Tensor):
    pass


def test_importing_loads_no_numpy():
    script = "import sys, hangsafe; assert 'numpy' not in sys.modules; assert callable(hangsafe.no_grad)"
    subprocess.run([sys.executable, "-c", script], check=True, timeout=100)


def test_type_checkers_and_the_manual_have_every_name():
    assert [path.name for path, text in names.files().items() if path.read_text() != text] == [], "run `make names`"


def test_one_function_gives_an_op_its_in_place_form():
    def scaled_sum(input, other, *, scale=1):
        return (input + other) * scale

    method, x, y = overwriting("scaled_sum_", scaled_sum), hs.ones(2), hs.ones(2, requires_grad=True)
    assert method(x, other=y, scale=3) is x
    x.sum().backward()
    assert (x.tolist(), y.grad.tolist()) == ([6, 6], [3, 3])


@pytest.mark.parametrize("data", [1.5, 2, True, [], [[1, 2]], [1, 2.5], np.ones(2), np.float16(1), np.ones(2, "u1")])
def test_types_are_inferred_as_in_pytorch(device, data):
    ours, theirs = hs.tensor(data, device=device), torch.tensor(data)
    assert (f"torch.{ours.dtype.name}", ours.tolist()) == (str(theirs.dtype), theirs.tolist())


def test_python_protocols(device):
    x = hs.tensor([[1.0, 2.0], [3.0, 4.0]], device=device)
    assert (len(x), [row.tolist() for row in x], np.asarray(x).tolist()) == (2, x.tolist(), x.tolist())
    assert (float(x[0, 1]), int(x[1, 0]), bool(x[0, 0]), f"{x.mean():.2f}") == (2, 3, True, "2.50")
    assert "abcd"[x.argmax()] == "d" and x not in (None, "text") and {x: 1}[x] == 1
    assert (np.float32(2) * x).tolist() == [[2, 4], [6, 8]]
    assert x.device == hs.device(device, 0 if device == "cuda" else None)


def test_repr():
    x = hs.tensor([[1.5, 2], [3, 4]], hs.float16, requires_grad=True)
    assert repr(x) == "tensor([[1.5, 2. ],\n        [3. , 4. ]], dtype=hangsafe.float16, requires_grad=True)"


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_duplicates_keep_everything_but_memory(device, duplicate):
    x = Tagged(hs.randn(2, 3, 4, 5, device=device).bfloat16().contiguous(hs.channels_last)._array, True)
    x.note = ["kept"]
    twin = duplicate(x)
    assert (type(twin), twin.note, twin.requires_grad) == (Tagged, ["kept"], True)
    assert (twin.dtype, twin.device, twin.stride()) == (x.dtype, x.device, x.stride()) and hs.equal(twin, x)
    twin.data.zero_()
    assert x.any()


def test_a_pickle_from_a_later_release_is_refused():
    rebuild, (version, *fields), _ = hs.ones(1).__reduce__()
    with pytest.raises(ValueError, match="Upgrade"):
        rebuild(version + 1, *fields)


def test_numpy_and_dlpack_share_or_copy_as_documented():
    values = np.zeros(3, np.float32)
    shared, copied = hs.from_numpy(values), hs.tensor(values)
    torch.from_dlpack(shared)[0] = 1
    shared.numpy()[1] = 9
    hs.from_dlpack(torch.from_numpy(values))[2] = 3
    assert (values.tolist(), copied.tolist()) == ([1, 0, 3], [0, 0, 0])
    assert hs.from_numpy(values[::-1]).tolist() == [3, 0, 1]
    assert hs.from_numpy(np.frombuffer(b"\1\2", np.uint8)).add_(1).tolist() == [2, 3]


def test_the_old_constructor_takes_sizes_or_data():
    assert [hs.Tensor(*given).shape for given in [(), (3,), (2, 1, 4), (hs.ones(2, 3).shape,)]] == [
        (0,),
        (3,),
        (2, 1, 4),
        (2, 3),
    ]
    assert (hs.Tensor([2, 3]).dtype, hs.Tensor([2, 3]).tolist()) == (hs.float32, [2, 3])
    assert hs.ones(2, 3).shape.numel() == 6


def test_moves_between_devices_carry_gradients(device):
    x = hs.ones(2, requires_grad=True)
    (x.to(device, hs.float16) * hs.tensor(3.0)).cpu().sum().backward()
    assert x.grad.tolist() == [3, 3] and x.to("cpu") is x and x.to("cpu", copy=True) is not x


def test_a_seed_repeats_every_draw(device):
    def draws():
        hs.manual_seed(7)
        made = hs.rand(5, device=device), hs.randint(9, (5,), device=device), hs.randperm(9, device=device)
        return [tensor.tolist() for tensor in made]

    assert draws() == draws() and sorted(draws()[2]) == list(range(9))


def test_ops_make_no_hidden_host_copies(device):
    x, classes = hs.randn(4, 5, device=device, requires_grad=True), hs.randint(5, (4,), device=device)
    with backend_calls(device) as calls:
        y = x.flip(1) * hs.tensor(2.0, device=device) + F.one_hot(classes, 5)
        y[y < 0] = 0
        y[classes % 4] = 1
        picked = y[hs.arange(4, device=device), classes]
        (picked.sum() + y.topk(2).values.std() + F.nll_loss(y, classes)).backward()
    assert not {"from_host", "to_host"} & set(calls)


@pytest.mark.parametrize("change", ["requires_grad", "data", "grad"])
def test_a_recorded_step_depends_on_its_leaves(change):
    weight, frozen = hs.ones(2, requires_grad=True), hs.ones(2)
    recorded = record(lambda: (weight * frozen).sum().backward())
    weight.grad = None
    assert still_holds(recorded)
    setattr(weight if change == "grad" else frozen, change, True if change == "requires_grad" else hs.ones(2))
    assert not still_holds(recorded)


def test_a_recording_keeps_no_temporaries_alive():
    x, temporaries = hs.ones(2), []

    def step():
        hidden = x + 1
        temporaries.append(weakref.ref(hidden))
        return hidden * 2

    recorded = record(step)
    assert recorded.guards and temporaries[0]() is None


@pytest.mark.gpu
def test_a_cpu_scalar_is_refused_in_a_captured_step():
    x, scale = hs.ones(2, device="cuda"), hs.tensor(2.0)
    with pytest.raises(hs.CaptureError, match="CPU tensor"):
        hs.capture(lambda: x * scale)()
