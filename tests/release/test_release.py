"""What a release offered still works, and what it stored still opens. freeze.py wrote each release's folder."""

import functools
import importlib
import json
import pickle
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

import hangsafe as hs
from tests.jobs import HANGSAFE

from . import freeze

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/facts.json"))
pytestmark = pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)


def facts(release):
    return json.loads((release / "facts.json").read_text())


def broken_calls(before, now):
    """Why a call that fitted the parameters `before` might not fit those of `now`."""

    def parsed(parameters):
        parts = [each.removeprefix("*,").partition("=") for each in parameters if each[0] != "*" or each[1] == ","]
        return {name: default for name, _, default in parts}

    def positional(parameters):
        return [each.partition("=")[0] for each in parameters if each[0] != "*"]

    def rests(parameters):
        return {"**" if each[1] == "*" else "*" for each in parameters if each[0] == "*" and each[1] != ","}

    old, new = parsed(before), parsed(now)
    problems = [f"{name} is gone" for name in old if name not in new]
    problems += [f"{name} needs a value" for name in new if not new[name] and old.get(name, True)]
    problems += [f"{name}'s default" for name in old if old[name] not in ("", "...", new.get(name))]
    if positional(now)[: len(positional(before))] != positional(before):
        problems.append("the order has changed")
    return problems + [f"{rest} is gone" for rest in rests(before) - rests(now)]


def test_public_names_take_the_same_arguments(release):
    problems = {}
    for name, before in json.loads((release / "names.json").read_text()).items():
        module, _, path = name.partition(":")
        value = functools.reduce(getattr, path.split("."), importlib.import_module(module))
        if before and (broken := broken_calls(before, freeze.parameters(value) or before)):
            problems[name] = broken
    assert problems == {}


def test_flags_stay(release):
    for command, flags in facts(release)["flags"].items():
        assert set(flags) <= set(freeze.flags(command))


def test_metrics_and_routes_stay(release, tmp_path):
    with freeze.stuck_job(tmp_path) as job:
        metrics, routes = freeze.served(job)
    assert facts(release)["metrics"].items() <= metrics.items()
    assert set(facts(release)["routes"]) <= set(routes)


def test_a_checkpoint_goes_on_as_it_would_have(release, tmp_path):
    parts = freeze.training_parts()
    assert hs.Checkpoints(shutil.copytree(release / "checkpoints", tmp_path / "copy"), **parts).resume() == 3
    np.testing.assert_allclose(freeze.train(4, **parts), facts(release)["later_losses"], rtol=1e-5)


def test_weights_and_a_pickled_model_give_the_same_outputs(release):
    model = freeze.training_parts()["model"]
    model.load_state_dict(hs.load(release / "weights.safetensors"))
    for each in model, pickle.loads((release / "model.pickle").read_bytes()):
        np.testing.assert_allclose(each.eval()(freeze.images()).tolist(), facts(release)["outputs"], atol=1e-6)


def test_pickled_values_open(release):
    tensor, dtype, error = pickle.loads((release / "values.pickle").read_bytes())
    assert tensor.dtype is dtype is hs.float16
    assert tensor.tolist() == freeze.images().half().tolist()
    assert type(error) is hs.DeadlockError and error.report["summary"] == "stuck"


def test_a_report_is_shown_whole(release, tmp_path):
    report = json.loads((release / "report.json").read_text())
    text = subprocess.check_output([*HANGSAFE, "show", release / "report.json"], text=True, timeout=60)
    subprocess.check_call([*HANGSAFE, "show", release / "report.json", "--html", tmp_path / "page.html"], timeout=60)
    assert report["summary"] in " ".join(text.split())
    for shown in text, (tmp_path / "page.html").read_text():
        assert "node1" in shown and "job.py" in shown and report["cause"]["kind"] in shown
