"""Writes down what a release offers, and files as it stores them: `python -m tests.release.freeze FOLDER`.

Run it with that release installed. test_release.py holds every later version to each such folder.
"""

import argparse
import html
import importlib
import inspect
import json
import pickle
import re
import sys
import tempfile
from pathlib import Path

import hangsafe as hs
from hangsafe import nn, optim
from hangsafe_watchdog import cli
from tests.jobs import Job

MODULES = (
    "amp autograd cuda data data.transforms dist engine metrics models nn nn.functional nn.init nn.parallel nn.utils "
    "optim optim.lr_scheduler"
).split()
STUCK = """
    import threading
    import hangsafe as hs

    hs.engine.push(lambda: None)
    hs.engine.wait_all()
    lock = threading.Lock()
    with lock:
        with lock:
            pass
"""


def parameters(function):
    """As `name` or `name=default`, with `*` before those that are keywords only. None if there is no signature."""
    try:
        found = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return None
    marks = {"VAR_POSITIONAL": "*", "VAR_KEYWORD": "**", "KEYWORD_ONLY": "*,"}
    plain = (bool, int, float, str, type(None))
    return [
        marks.get(each.kind.name, "")
        + each.name
        + ("" if each.default is each.empty else f"={each.default!r}" if type(each.default) in plain else "=...")
        for each in found
    ]


def public_names():
    names = {}
    for module in [hs, *(importlib.import_module(f"hangsafe.{name}") for name in MODULES)]:
        for name in getattr(module, "__all__", None) or dir(module):
            value = getattr(module, name)
            names[f"{module.__name__}:{name}"] = parameters(value) if callable(value) else None
            ours = [each for each in getattr(value, "__mro__", ()) if each.__module__.startswith("hangsafe")]
            # What a class inherits from a public one is listed there.
            for owner in ours[:1] + [each for each in ours[1:] if each.__name__.startswith("_")]:
                for member in (each for each in vars(owner) if not each.startswith("_")):
                    method = getattr(value, member)
                    names[f"{module.__name__}:{name}.{member}"] = parameters(method) if callable(method) else None
    return names


def flags(command):
    parser = argparse.ArgumentParser()
    importlib.import_module(f"hangsafe_watchdog.commands.{command}").configure(parser)
    verbs = [each for action in parser._actions if isinstance(action.choices, dict) for each in action.choices.values()]
    return sorted({flag for each in [parser, *verbs] for flag in each._option_string_actions})


def served(job):
    """The metrics of a job that has deadlocked, each with its labels, and the routes that answer."""
    from prometheus_client.parser import text_string_to_metric_families

    job.until(lambda: job.metric("hangsafe_hung"))
    samples = [each for family in text_string_to_metric_families(job.scrape()) for each in family.samples]
    metrics = {each.name: sorted(each.labels) for each in samples if each.name.startswith("hangsafe_")}
    links = ["/", "/healthz", "/metrics"]
    for link in links:
        found = re.findall(r'href="/?(\w[^":]*)"', job.get(link)[1])
        links += [each for each in dict.fromkeys(f"/{html.unescape(each)}" for each in found) if each not in links]
    return metrics, sorted({link.partition("?")[0] for link in links if job.get(link)[0] == 200})


def stuck_job(folder):
    return Job(folder, STUCK, watch=["--listen=127.0.0.1:0", "--on-hang=report"])


def training_parts():
    hs.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.ReLU(), nn.Flatten(), nn.Linear(8, 3))
    optimizer = optim.AdamW(model.parameters(), lr=0.01)
    return {"model": model, "optimizer": optimizer, "scheduler": optim.lr_scheduler.StepLR(optimizer, 2)}


def images():
    return (hs.arange(64, dtype=hs.float32) * 0.37).sin().reshape(4, 1, 4, 4)


def train(steps, model, optimizer, scheduler):
    losses = []
    for _ in range(steps):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(images()), hs.tensor([0, 1, 2, 1]))
        loss.backward()
        optimizer.step()
        scheduler.step()
        losses.append(loss.item())
    return losses


def main(folder):
    folder.mkdir()
    parts = training_parts()
    train(3, **parts)
    checkpoints = hs.Checkpoints(folder / "checkpoints", **parts)
    checkpoints.save(3)
    checkpoints.wait()
    hs.save(parts["model"].state_dict(), folder / "weights.safetensors")
    (folder / "model.pickle").write_bytes(pickle.dumps(parts["model"]))
    (folder / "values.pickle").write_bytes(pickle.dumps([images().half(), hs.float16, hs.DeadlockError("stuck")]))
    facts = {"outputs": parts["model"].eval()(images()).tolist()}
    parts["model"].train()
    facts["later_losses"] = train(4, **parts)

    with tempfile.TemporaryDirectory() as scratch, stuck_job(scratch) as job:
        facts["metrics"], facts["routes"] = served(job)
        report = job.wait_for_report("deadlock") | {"environment": {"host": "node1"}}
        for stack in report["threads"]:  # The others name this machine's folders.
            stack["frames"] = [frame for frame in stack["frames"] if frame["file"].startswith(scratch)]
        text = json.dumps(report, indent=1).replace(scratch, "/jobs").replace(str(Path.cwd()), "/src")
        (folder / "report.json").write_text(f"{text}\n")
    facts["flags"] = {command: flags(command) for command in cli.COMMANDS}
    (folder / "facts.json").write_text(json.dumps(facts, indent=1) + "\n")
    lines = (f"{json.dumps(name)}: {json.dumps(value)}" for name, value in public_names().items())
    (folder / "names.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
