import copy

import numpy as np
import pytest
import torch

import hangsafe as hs
from hangsafe import nn, optim
from hangsafe._base.capturing import CaptureError
from hangsafe._record import runtime
from tests.nn.guards import record, still_holds
from tests.nn.pairs import assert_close

SHAPES = [(5, 3, 2, 2), (7,), ()]
RULES = [
    ("SGD", {}),
    ("SGD", {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.1, "nesterov": True}),
    ("SGD", {"lr": 0.1, "momentum": 0.8, "dampening": 0.3, "maximize": True}),
    ("Adam", {}),
    ("Adam", {"lr": 0.1, "betas": (0.7, 0.9), "eps": 0.01, "weight_decay": 0.1, "maximize": True}),
    ("AdamW", {"lr": 0.1}),
    ("AdamW", {"lr": 0.1, "betas": (0.5, 0.5), "amsgrad": True}),
    ("RMSprop", {}),
    ("RMSprop", {"alpha": 0.8, "momentum": 0.9, "centered": True, "weight_decay": 0.1, "maximize": True}),
    ("Adadelta", {"rho": 0.8, "weight_decay": 0.1}),
    ("Adagrad", {"lr_decay": 0.1, "initial_accumulator_value": 0.5}),
]


class Run:
    """Parameters in two groups and their optimizer, in either framework."""

    def __init__(self, library, name, options, device="cpu"):
        self.library, self.device = library, device
        self.parameters = [library.nn.Parameter(library.ones(shape, device=device)) for shape in SHAPES]
        groups = [{"params": self.parameters[:2]}, {"params": self.parameters[2], "lr": 0.03, "initial_lr": 1}]
        self.optimizer = getattr(library.optim, name)(groups, **options)

    def train(self, seeds):
        for seed in seeds:
            self.optimizer.zero_grad()
            self.optimizer.param_groups[0]["lr"] *= 0.9
            for number, parameter in enumerate(self.parameters):
                if number != seed:  # each parameter goes without a gradient once
                    values = np.random.default_rng(seed).standard_normal(tuple(parameter.shape), np.float32)
                    parameter.grad = self.library.tensor(values, device=self.device)
            self.optimizer.step()
        return self

    def resume(self, other):
        saved = other.optimizer.state_dict()
        if other.library is not self.library:
            convert = np.array if self.library is hs else torch.tensor
            saved["state"] = {
                number: {key: convert(value.numpy()) for key, value in state.items()}
                for number, state in saved["state"].items()
            }
        self.optimizer.load_state_dict(saved)
        with self.library.no_grad():
            for parameter, source in zip(self.parameters, other.parameters, strict=True):
                parameter.copy_(self.library.tensor(source.detach().numpy()))
        return self

    def assert_matches(self, other):
        for ours, theirs in zip(self.parameters, other.parameters, strict=True):
            assert_close(ours, theirs, 2e-6)


@pytest.mark.parametrize(("name", "options"), RULES)
def test_steps_match_pytorch(name, options, device):
    Run(hs, name, options, device).train(range(6)).assert_matches(Run(torch, name, options).train(range(6)))


@pytest.mark.parametrize(("name", "options"), RULES)
@pytest.mark.parametrize("libraries", [(hs, hs), (hs, torch), (torch, hs)], ids=["own", "to-torch", "from-torch"])
def test_training_resumes_from_a_state_dict(libraries, name, options, device):
    first, second = (
        Run(library, name, given, device if library is hs else "cpu")
        for library, given in zip(libraries, (options, {}), strict=True)
    )
    second.resume(first.train(range(3))).train(range(3, 6)).assert_matches(first.train(range(3, 6)))
    assert second.optimizer.param_groups[1]["initial_lr"] == 1


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda saved: saved["param_groups"].pop(), r"groups of \[2\] parameters, expected \[2, 1\]"),
        (lambda saved: saved["state"][1].update(exp_avg=np.ones(3)), r"parameter 1.*\(3,\), expected \(7,\)"),
        (lambda saved: saved["state"][1].pop("exp_avg"), "parameter 1: got the state"),
        (lambda saved: saved["state"].update({9: {}}), "parameter 9"),
        (lambda saved: saved["param_groups"][1].update(amsgrad="yes"), "amsgrad"),
        (lambda saved: saved.pop("state"), "expected a dict with"),
    ],
)
def test_a_state_that_does_not_fit_changes_nothing(spoil, message):
    saved = Run(hs, "Adam", {"lr": 5}).train(range(4)).optimizer.state_dict()
    spoil(saved)
    run = Run(hs, "Adam", {}).train(range(2))
    with pytest.raises(ValueError, match=message):
        run.optimizer.load_state_dict(saved)
    run.train([5]).assert_matches(Run(hs, "Adam", {}).train([0, 1, 5]))


def test_every_element_of_a_large_parameter_moves_once(device):
    parameters = [hs.zeros(size, device=device, requires_grad=True) for size in (2049, 8192, 21001)]
    for parameter in parameters:
        parameter.grad = hs.arange(len(parameter), device=device).float()
    hs.optim.SGD(parameters, lr=1.0).step()
    assert all(hs.equal(parameter.detach(), -parameter.grad) for parameter in parameters)


def test_momentum_can_start_late(device):
    runs = [Run(hs, "SGD", {"dampening": 0.5}, device), Run(torch, "SGD", {"dampening": 0.5})]
    for run in runs:
        run.train(range(2)).optimizer.param_groups[0].update(momentum=0.9, lr=0.1)
        run.train(range(2, 5))
    runs[0].assert_matches(runs[1])


def test_state_follows_a_model_that_moves(device):
    model = nn.Linear(2, 2)
    optimizer = optim.Adam(model.parameters())
    for place, dtype in (("cpu", hs.float32), (device, hs.float64)):
        model.to(place, dtype)(hs.ones(1, 2, device=place, dtype=dtype)).sum().backward()
        optimizer.step()
    state = optimizer.state[model.bias]
    assert (state["step"].item(), state["exp_avg"].dtype, state["exp_avg"].device.type) == (2, hs.float64, device)


def test_a_copy_trains_on_its_own():
    run = Run(hs, "Adam", {}).train(range(2))
    parameters, optimizer = copy.deepcopy((run.parameters, run.optimizer))
    run.train([4])
    run.parameters, run.optimizer = parameters, optimizer
    run.train([5]).assert_matches(Run(hs, "Adam", {}).train([0, 1, 5]))


def test_closure():
    parameter = nn.Parameter(hs.ones(()))

    def closure():
        loss = parameter * 3
        loss.backward()
        return loss

    with hs.no_grad():
        assert optim.SGD([parameter], lr=1).step(closure).item() == 3
    assert parameter.item() == -2


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda ps: optim.SGD(ps, momentun=0.9), TypeError, "momentun.*momentum"),
        (lambda ps: optim.SGD([{"params": ps, "weight_deacy": 0}]), ValueError, "weight_deacy.*weight_decay"),
        (lambda ps: optim.SGD([{"params": ps, "learning_rate": 1}]), ValueError, "learning_rate.*'lr'"),
        (lambda ps: optim.SGD([{"param": ps}]), TypeError, "'param'.*'params'"),
        (lambda ps: optim.SGD(ps, lr=-1), ValueError, "lr=-1"),
        (lambda ps: optim.SGD(ps).param_groups[0].update(lr=float("nan")), ValueError, "lr=nan"),
        (lambda ps: optim.SGD(ps, nesterov=True), ValueError, "nesterov needs"),
        (lambda ps: optim.AdamW(ps, betas=(0.9, 1)), ValueError, "AdamW: got betas"),
        (lambda ps: optim.SGD([]), ValueError, "no parameters"),
        (lambda ps: optim.SGD(ps[0]), TypeError, "got Parameter"),
        (lambda ps: optim.SGD(nn.Sequential()), TypeError, r"got Sequential, expected model.parameters\(\)"),
        (lambda ps: optim.SGD(set(ps)), TypeError, "set"),
        (lambda ps: optim.SGD([ps[0] * 2]), ValueError, "leaf"),
        (lambda ps: optim.SGD([{"params": ps}, {"params": ps}]), ValueError, "more than once"),
    ],
)
def test_bad_input_is_named(build, error, message):
    with pytest.raises(error, match=message):
        build([nn.Parameter(hs.ones(2))])


def test_a_group_keeps_the_users_own_keys():
    extra = {"name": "head", "max_lr": 1, "max_momentum": 0.9, "weight_decay_scale": 2}
    optimizer = optim.SGD([{"params": nn.Linear(1, 1).named_parameters(), **extra}])
    group = optimizer.state_dict()["param_groups"][0]
    assert group.items() >= extra.items()
    assert group["param_names"] == ["weight", "bias"]


class Sign(optim.Optimizer):
    """An optimizer of a user's own."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    def step(self):
        with hs.no_grad():
            for group in self.param_groups:
                for parameter in group["params"]:
                    parameter -= group["lr"] * parameter.grad.sign()


CHANGES = {
    "lr": lambda optimizer, model: optimizer.param_groups[0].update(lr=0.5),
    "momentum": lambda optimizer, model: optimizer.param_groups[0].update(momentum=0),
    "group": lambda optimizer, model: optimizer.add_param_group({"params": model.bias}),
    "load": lambda optimizer, model: optimizer.load_state_dict({**optimizer.state_dict(), "state": {}}),
    "clear": lambda optimizer, model: optimizer.state.clear(),
}


def training(model, optimizer):
    def step(x):
        model.zero_grad()
        (model(x) ** 2).mean().backward()
        optimizer.step()

    return step


@pytest.mark.parametrize("change", CHANGES)
def test_only_a_change_of_arrays_needs_a_new_capture(change):
    model = nn.Linear(3, 2)
    optimizer = optim.SGD([model.weight], momentum=0.9)
    recorded = record(lambda: training(model, optimizer)(hs.ones(4, 3)))
    assert still_holds(recorded)
    assert runtime.count_step in recorded.actions
    CHANGES[change](optimizer, model)
    assert still_holds(recorded) == (change == "lr")


def test_clearing_gradients_alone_follows_new_parameters():
    model = nn.Linear(3, 2)
    optimizer = optim.SGD([model.weight])
    by_optimizer, by_model = record(optimizer.zero_grad), record(model.zero_grad)
    model.bias = nn.Parameter(hs.ones(2))
    optimizer.add_param_group({"params": model.bias})
    assert not still_holds(by_optimizer)
    assert not still_holds(by_model)


def test_a_users_optimizer_is_captured_anew_for_a_new_rate():
    model = nn.Linear(3, 2)
    optimizer = Sign(model.parameters(), lr=0.1)
    recorded = record(lambda: training(model, optimizer)(hs.ones(4, 3)))
    assert still_holds(recorded)
    assert recorded.actions.count(runtime.count_step) == 1
    CHANGES["lr"](optimizer, model)
    assert not still_holds(recorded)


@pytest.mark.parametrize("change", CHANGES)
def test_a_captured_step_follows_a_change(change, device):
    first, x = nn.Linear(3, 2, device=device), hs.randn(4, 3, device=device)
    models = [first, copy.deepcopy(first)]
    for model, wrap in zip(models, (hs.capture, lambda step: step), strict=True):
        optimizer = optim.SGD([model.weight], lr=0.1, momentum=0.9)
        step = wrap(training(model, optimizer))
        for number in range(8):
            if number == 4:
                CHANGES[change](optimizer, model)
            step(x)
    for captured, plain in zip(*(model.parameters() for model in models), strict=True):
        assert_close(captured, plain, 1e-5)


def test_setting_an_option_inside_a_captured_step_is_refused():
    group = optim.SGD([nn.Parameter(hs.ones(2))], lr=1).param_groups[0]
    with pytest.raises(CaptureError, match="'lr' at .*test_optimizers.py"):
        record(lambda: group.update(lr=2), on_gpu=True)
    assert group["lr"] == 1
