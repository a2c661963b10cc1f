"""`make names`: writes the ops' names for type checkers, and every public name for the manual."""

import importlib
import inspect
import sys
from collections import defaultdict
from pathlib import Path

import hangsafe as hs
from hangsafe._tensor.ops.methods import LEFT_OUT
from hangsafe._tensor.ops.registry import IN_PLACE, PLACES

ROOT = Path(__file__).parents[1]
NOTICE = "Written by `make names`. Do not edit."
PREFIXES = {"hs": "hs", "Tensor": "a tensor", "F": "nn.functional"}
MODULES = (
    "nn nn.init nn.utils optim optim.lr_scheduler autograd amp cuda dist linalg special utils.checkpoint utils.data"
).split()


def home(function):
    return function.__module__.rpartition(".")[2]


def stub(place, ops):
    if place == "Tensor":
        imports = [f"from hangsafe._tensor.ops import {each} as _{each}" for each in homes(ops)]
        names = ["class Exported:", *(f"    {name} = _{home(ops[name])}.{ops[name].__name__}" for name in sorted(ops))]
    else:  # imports, since a checker cannot infer the type of an assignment in time for a default argument
        imports = [f"from {ops[name].__module__} import {ops[name].__name__} as {name}" for name in sorted(ops)]
        names = ["__all__ = [", *(f'    "{name}",' for name in sorted(ops)), "]"]
    return "\n".join([f"# {NOTICE}", *imports, "", *names, ""])


def homes(ops):
    return sorted({home(function) for function in ops.values()})


def listed(names):
    return " ".join(f"`{name}`" for name in sorted(names, key=str.lower) if not name.startswith("_"))


def manual(places):
    families = defaultdict(lambda: defaultdict(list))
    for place, ops in places.items():
        for name, function in ops.items():
            families[function.__module__][name].append(place)
    lines = [
        "# Every public name",
        "",
        f"<!-- {NOTICE} -->",
        "Each has PyTorch's arguments and meaning, apart from [these differences](pytorch.md).",
        "",
        "## Ops",
    ]
    for module in sorted(families):
        rows = defaultdict(list)
        for name, found in families[module].items():
            rows[", ".join(PREFIXES.get(place, place) for place in sorted(found, key=str.lower))].append(name)
        title = inspect.getdoc(sys.modules[module]).split("\n\n")[0].replace("\n", " ").partition(". ")[0]
        lines += ["", f"{title.rstrip('.')}:", "", "| In | Names |", "|---|---|"]
        lines += [f"| {where} | {listed(names)} |" for where, names in sorted(rows.items())]
    rest = {"hs": dir(hs), "Tensor": set(dir(hs.Tensor)) - set(LEFT_OUT), "F": hs.nn.functional.__all__}
    lines += ["", "## The rest", "", "| In | Names |", "|---|---|"]
    for place, names in rest.items():
        if others := set(names) - set(places[place]):
            lines.append(f"| {PREFIXES[place]} | {listed(others)} |")
    lines += [f"| {name} | {listed(importlib.import_module(f'hangsafe.{name}').__all__)} |" for name in MODULES]
    return "\n".join([*lines, ""])


def files():
    places = {place: dict(ops) for place, ops in PLACES.items()}
    places["Tensor"] |= places.pop(IN_PLACE, {})
    stubs = {ROOT / f"hangsafe/_names/{place}.pyi": stub(place, ops) for place, ops in places.items()}
    return stubs | {ROOT / "docs/reference/names.md": manual(places)}


if __name__ == "__main__":
    for path, text in files().items():
        path.write_text(text)
