import copy
import pickle

import numpy as np
import pytest
import torch

import hangsafe as hs
from hangsafe import nn
from tests.nn.guards import record, still_holds
from tests.nn.pairs import assert_same_state, assert_unchanged, pair, snapshot


def build(nn):
    library = torch if nn is torch.nn else hs

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(0.0))
            self.register_buffer("offset", library.ones(2))
            self.register_buffer("scratch", library.ones(2), persistent=False)
            self.register_parameter("absent", None)
            self.gain = nn.Parameter(library.ones(2))
            self.heads = nn.ModuleDict({"b": nn.Linear(4, 2), "a": nn.Linear(4, 2)})
            self.heads["a"].weight = self.heads["b"].weight
            self.again = nn.ModuleList([self.body[0]])
            self.temperature = 2.0

        def forward(self, x):
            return self.heads["a"](self.body(x)) * self.gain / self.temperature + self.offset

    return Model()


@pytest.mark.parametrize("walk", ["named_parameters", "named_buffers", "named_modules", "named_children"])
def test_names_and_order_match_pytorch(walk):
    assert list(dict(getattr(build(nn), walk)())) == list(dict(getattr(build(torch.nn), walk)()))


def test_state_goes_both_ways_with_pytorch(device):
    ours, theirs = pair(build, device)
    assert_same_state(ours, theirs)
    other = build(torch.nn).double()
    other.load_state_dict({key: torch.tensor(value) for key, value in snapshot(ours).items()})
    assert_same_state(ours, other)
    fresh = build(torch.nn)
    ours.load_state_dict(fresh.state_dict())
    assert_same_state(ours, fresh)


def test_loading_copies_in_place(device):
    model, source = build(nn).to(device), build(nn)
    arrays = [parameter._array for parameter in model.parameters()]
    assert model.load_state_dict(source.state_dict()) == ([], [])
    assert all(parameter._array is array for parameter, array in zip(model.parameters(), arrays, strict=True))
    expected = snapshot(source)
    nn.init.zeros_(source.gain)
    assert_unchanged(model, expected)


def test_a_state_that_does_not_fit_is_listed_and_changes_nothing(device):
    model = build(nn).to(device)
    before = snapshot(model)
    state = {key: value + 1 for key, value in before.items()}
    del state["gain"]
    state.update({"extra": np.ones(7), "heads.a.bias": np.ones(5), "offset": "text"})
    with pytest.raises(RuntimeError) as error:
        model.load_state_dict(state)
    assert str(error.value).splitlines()[1:] == [
        "  missing 'gain': expected shape (2,)",
        "  unexpected 'extra': got shape (7,)",
        "  'offset': got str, expected a tensor or a NumPy array of numbers",
        "  'heads.a.bias': got shape (5,), expected (2,)",
    ]
    with pytest.raises(RuntimeError, match="heads.a.bias"):
        model.load_state_dict(state, strict=False)
    assert_unchanged(model, before)


def test_loose_loading_reports_the_keys():
    model = nn.BatchNorm2d(2)
    result = model.load_state_dict({"weight": np.array([3, 4]), "extra": np.ones(1)}, strict=False)
    assert result.missing_keys == ["bias", "running_mean", "running_var"]
    assert result.unexpected_keys == ["extra"]
    assert model.weight.tolist() == [3, 4]


def test_to_keeps_parameters_and_casts_only_floats(device):
    model = build(nn)
    gain = model.gain
    model(hs.randn(4, 3)).sum().backward()
    assert model.to(device=device, dtype=hs.float64) is model
    assert model.gain is gain
    assert gain.requires_grad
    assert {(t.dtype, t.device.type) for t in (gain, gain.grad, model.scratch)} == {(hs.float64, device)}
    assert model.body[1].num_batches_tracked.dtype is hs.int64
    with pytest.raises(TypeError, match="int64"):
        model.to(hs.int64)


def test_train_apply_freeze_and_zero_grad_reach_submodules():
    model = build(nn)
    assert not any(module.training for module in model.eval().modules())
    assert all(module.training for module in model.train().modules())
    visited = []
    model.body.apply(visited.append)
    assert visited == [*model.body, model.body]

    model.heads.requires_grad_(False)
    model(hs.randn(4, 3)).sum().backward()
    assert model.heads["a"].bias.grad is None
    model.zero_grad(set_to_none=False)
    assert model.gain.grad.tolist() == [0, 0]
    model.zero_grad()
    assert model.gain.grad is None


def test_attributes_keep_their_kind():
    model = build(nn)
    with pytest.raises(TypeError, match="gain: got Tensor, expected a Parameter"):
        model.gain = hs.ones(2)
    with pytest.raises(TypeError, match="body: got int, expected a Module"):
        model.body = 3
    with pytest.raises(KeyError, match="already has"):
        model.register_buffer("gain", hs.ones(2))
    model.offset = hs.zeros(2)
    model.body = model.heads = None
    del model.gain, model.again
    assert {key: value.tolist() for key, value in model.state_dict().items()} == {"offset": [0, 0]}


def test_hooks_see_and_replace_values():
    layer = nn.Identity()
    with layer.register_forward_pre_hook(lambda module, args: args[0] + 1):
        handle = layer.register_forward_hook(lambda module, args, output: output * args[0])
        assert layer(2) == 9
        assert nn.Identity()(2) == 2
        handle.remove()
        assert layer(2) == 3
    assert layer(2) == 2


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_copies_are_independent_and_keep_shared_weights(duplicate, device):
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2), nn.BatchNorm1d(2)).to(device)
    model[1].weight = model[0].weight
    before, twin = snapshot(model), duplicate(model)
    assert_unchanged(twin, before)
    assert twin[1].weight is twin[0].weight
    twin(hs.randn(4, 2, device=device))
    nn.init.zeros_(twin[0].weight)
    assert_unchanged(model, before)


@pytest.mark.parametrize("container", ["Sequential", "ModuleList"])
def test_editing_a_list_matches_pytorch(container):
    def edit(nn):
        layers = getattr(nn, container)()
        layers.extend([nn.Linear(1, size) for size in (1, 2, 3)])
        layers.insert(1, nn.Linear(1, 4))
        layers[-1] = nn.Linear(1, 5)
        del layers[0]
        layers.append(nn.Linear(1, 6))
        layers.pop(1)
        return repr(layers), repr(layers[1:]), len(layers), list(layers.state_dict())

    assert edit(nn) == edit(torch.nn)


def test_containers_name_bad_input():
    with pytest.raises(TypeError, match="got the class ReLU"):
        nn.Sequential(nn.ReLU)
    with pytest.raises(IndexError, match="index 1 .* 1 modules"):
        nn.Sequential(nn.ReLU())[1]
    with pytest.raises(NotImplementedError, match="ModuleList .* forward"):
        nn.ModuleList([nn.ReLU()])(1)
    with pytest.raises(KeyError, match="keys"):
        nn.ModuleDict({"keys": nn.ReLU()})


CHANGES = {
    "mode": lambda model: model.eval(),
    "one layer's mode": lambda model: model.body[1].eval(),
    "layer option": lambda model: setattr(model.body[2], "p", 1.0),
    "own attribute": lambda model: setattr(model, "temperature", 5.0),
    "parameter": lambda model: setattr(model, "gain", nn.Parameter(model.gain.detach() * 3)),
    "buffer": lambda model: setattr(model, "offset", model.offset + 1),
    "submodule": lambda model: model.heads.update({"a": model.heads["b"]}),
    "table": lambda model: model.heads._modules.update(a=model.heads["b"]),
    "hook": lambda model: model.body.register_forward_hook(lambda module, args, output: output * 2),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_is_declared_to_capture(change):
    model = build(nn)
    recorded = record(lambda: model(hs.ones(4, 3)))
    model.load_state_dict(snapshot(model))
    model.eval().train()
    assert still_holds(recorded)
    CHANGES[change](model)
    assert not still_holds(recorded)


@pytest.mark.parametrize("change", CHANGES)
def test_a_captured_step_follows_a_change(change, device):
    model, x = build(nn).to(device), hs.randn(4, 3, device=device)
    plain = copy.deepcopy(model)
    step = hs.capture(lambda x: model(x).detach())
    for number in range(8):
        if number == 4:
            CHANGES[change](model)
            CHANGES[change](plain)
        np.testing.assert_allclose(step(x).numpy(), plain(x).detach().numpy(), rtol=1e-4, atol=1e-5)


def test_what_a_step_sets_itself_does_not_capture_it_anew():
    model = build(nn).eval()

    def step():
        model.train()
        model.last = model(hs.ones(4, 3))

    recorded = record(step)
    model.eval()
    assert still_holds(recorded)
    assert (id(model.body[1]), "training") in recorded.assigned
