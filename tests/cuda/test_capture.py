"""A captured step must do exactly what the same step does uncaptured."""

import copy
import inspect

import numpy as np
import pytest

import hangsafe as hs
from hangsafe import nn, optim
from hangsafe.nn import functional as F

pytestmark = pytest.mark.gpu


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.convs = nn.ModuleList(nn.Conv2d(8, 8, 3, padding=1, bias=False) for _ in range(4))
        self.norms = nn.ModuleList(nn.BatchNorm2d(8) for _ in range(4))
        self.dropout, self.head = nn.Dropout(0.25), nn.Linear(8, 4)

    def forward(self, x):
        x = F.relu(self.norms[0](self.convs[0](x)))
        for conv, norm in zip(self.convs[1:], self.norms[1:], strict=True):
            x = F.relu(norm(conv(x)) + x)
        return self.head(self.dropout(F.adaptive_avg_pool2d(x, 1).flatten(1)))


class Trainer:
    def __init__(self, model, wrap, make_optimizer):
        self.model, self.optimizer = model, make_optimizer(model.parameters())
        self.scaler = hs.amp.GradScaler(init_scale=2.0**18, growth_interval=3)
        self.python_runs = 0
        self.step, self.predict, self.accumulate = wrap(self._step), wrap(self._predict), wrap(self._accumulate)

    def _predict(self, images):
        with hs.no_grad(), hs.autocast("cuda"):
            return self.model(images)

    def _accumulate(self, images, labels):
        self.python_runs += 1
        with hs.autocast("cuda"):
            loss = F.cross_entropy(self.model(images), labels)
        self.scaler.scale(loss).backward()
        return loss

    def _step(self, images, labels):
        self.optimizer.zero_grad()
        loss = self._accumulate(images, labels)
        self.update()
        return loss

    def update(self):
        self.scaler.unscale_(self.optimizer)
        nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.scaler.step(self.optimizer)
        self.scaler.update()


def batch(seed, size=6):
    random = np.random.default_rng(seed)
    images = random.standard_normal((size, 8, 6, 6), np.float32)
    return hs.tensor(images, device="cuda"), hs.tensor(random.integers(0, 4, size), device="cuda")


def sgd(parameters):
    return optim.SGD(parameters, lr=0.1, momentum=0.9, weight_decay=0.01)


def both_ways(script, make_optimizer=sgd):
    """Runs `script` uncaptured and captured, compares all that it yields and the model, and returns the second."""
    hs.manual_seed(0)
    model, runs = Net().to("cuda"), []
    for wrap in (lambda step: step, hs.capture):
        hs.manual_seed(1)
        trainer = Trainer(copy.deepcopy(model), wrap, make_optimizer)
        results = [*script(trainer), *trainer.model.state_dict().values()]
        runs.append([result.detach().float().cpu().numpy() for result in results])
    for number, (expected, got) in enumerate(zip(*runs, strict=True)):
        assert np.isfinite(got).all()
        np.testing.assert_allclose(got, expected, rtol=5e-3, atol=2e-3, err_msg=f"result {number}")
    return trainer


@pytest.mark.parametrize("make_optimizer", [sgd, lambda parameters: optim.AdamW(parameters, lr=0.1, eps=1e-2)])
def test_learning_rate_last_batch_and_evaluation(make_optimizer):
    def script(trainer):
        for epoch in range(5):
            trainer.model.train()
            for number, size in enumerate((6, 6, 6, 3)):
                trainer.optimizer.param_groups[0]["lr"] = 0.05 / (1 + 4 * epoch + number)
                yield trainer.step(*batch(4 * epoch + number, size))
            trainer.model.eval()
            yield trainer.predict(batch(99)[0])
        yield hs.tensor(trainer.scaler.get_scale())

    assert both_ways(script, make_optimizer).python_runs <= 5


def test_one_step_in_both_modes():
    def script(trainer):
        for number in range(10):
            trainer.model.train(number % 2 == 0)
            yield trainer.step(*batch(number))

    assert both_ways(script).python_runs <= 5


def test_gradients_accumulate_across_replays():
    def script(trainer):
        for number in range(15):
            yield trainer.accumulate(*batch(number))
            if number % 3 == 2:
                trainer.update()
                trainer.optimizer.zero_grad()

    assert both_ways(script).python_runs < 10


def test_changes_from_outside_reach_a_replay():
    def script(trainer):
        first = copy.deepcopy(trainer.model.state_dict())
        changes = {
            4: lambda: trainer.model.load_state_dict(first),
            6: lambda: trainer.model.convs[1].weight.data.mul_(-1),
            8: lambda: setattr(trainer.model.dropout, "p", 0.5),
            12: lambda: trainer.model.convs[2].weight.requires_grad_(False),
            16: lambda: trainer.optimizer.load_state_dict(trainer.optimizer.state_dict()),
        }
        for number in range(20):
            changes.get(number, lambda: None)()
            yield trainer.step(*batch(number))

    both_ways(script)


def test_outputs_are_copies_and_inputs_may_be_written():
    total = hs.zeros(3, device="cuda")

    @hs.capture
    def step(x, options):
        x.mul_(options["by"])
        total.add_(x)
        return {"sum": x.sum(), "name": "step"}

    inputs = [hs.full((3,), float(number), device="cuda") for number in range(5)]
    outputs = [step(x, {"by": 2}) for x in inputs]
    assert [output["sum"].item() for output in outputs] == [0, 6, 12, 18, 24]
    assert [x.tolist() for x in inputs] == [[2 * number] * 3 for number in range(5)]
    assert total.tolist() == [20] * 3
    assert step(inputs[1], {"by": 3})["sum"].item() == 18


def test_a_tensor_that_was_rebound_is_read_afresh():
    step = hs.capture(lambda: held * 2)
    for number in (1.0, 5.0):
        held = hs.full((3,), number, device="cuda")
        assert [step().tolist() for _ in range(3)] == [[2 * number] * 3] * 3


def test_replacing_a_tensor_inside_the_step_is_an_error():
    total = hs.zeros(3, device="cuda")

    @hs.capture
    def step():
        nonlocal total
        total = total + 1

    step()
    with pytest.raises(hs.CaptureError, match="update it in place"):
        step()


def test_a_replay_waits_for_pushed_ops():
    weights = hs.zeros(3, device="cuda")
    step = hs.capture(lambda: weights * 2)
    for number in range(4):
        hs.engine.push(lambda number=number: weights.fill_(number), writes=[weights])
        assert step().tolist() == [2 * number] * 3


@pytest.mark.parametrize(
    "action",
    [
        lambda x: x.sum().item(),
        lambda x: x.cpu(),
        lambda x: bool(x.sum() > 0),
        lambda x: hs.tensor([1.0], device="cuda"),
        lambda x: hs.cuda.synchronize(),
        lambda x: hs.engine.push(print),
        lambda x: hs.manual_seed(0),
        lambda x: hs.zeros(1).add_(1),
    ],
)
def test_what_cannot_be_captured_names_its_line(action):
    x = hs.ones(3, device="cuda")
    with pytest.raises(hs.CaptureError, match=f"test_capture.py:{inspect.getsourcelines(action)[1]} "):
        hs.capture(lambda: (action(x), x * 2)[1])()
    assert (x * 2).tolist() == [2, 2, 2]


def test_an_error_while_capturing_leaves_the_stream_usable():
    calls, weight = [], hs.ones(3, device="cuda", requires_grad=True)

    @hs.capture
    def step(x):
        calls.append(x.shape)
        weight.grad = None
        (weight * x).sum().backward()
        if len(calls) == 2:
            raise KeyError("only now")

    step(hs.full((3,), 2.0, device="cuda"))
    with pytest.raises(KeyError):
        step(hs.full((3,), 3.0, device="cuda"))
    assert weight.grad.tolist() == [2, 2, 2]
    for number in range(4):
        step(hs.full((3,), float(number), device="cuda"))
        assert weight.grad.tolist() == [number] * 3
    assert len(calls) == 4


def test_a_step_that_never_replays_says_so():
    x = hs.ones(3, device="cuda")
    step = hs.capture(lambda by: x * by)
    with pytest.warns(RuntimeWarning, match="no replay"):
        assert [step(by).sum().item() for by in range(60)] == [3 * by for by in range(60)]


@pytest.mark.parametrize("op", [F.relu, lambda x: F.max_pool2d(x, 2), lambda x: x + x], ids=["relu", "pool", "add"])
def test_a_replay_sees_a_change_to_a_deferred_tensor_from_outside(op):
    features = F.batch_norm(hs.randn(2, 4, 4, 4, device="cuda"), None, None, training=True)
    step = hs.capture(lambda: op(features).abs().sum())
    assert min(step().item() for _ in range(3)) > 0
    features += hs.full(features.shape, -100.0, device="cuda")
    F.relu(features, inplace=True)
    assert step().item() == 0
