"""The cases of repro/ that need no GPU, spelt otherwise: with their variables renamed, and as bytecode with no source.

python -m benchmarks.disguises [renamed] [bytecode]
"""

from __future__ import annotations

import ast
import dataclasses
import io
import py_compile
import shutil
import sys
import tempfile
import threading
import tokenize
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from hangsafe_watchdog.repro import catalog, needs, trial


def _variables(source: str) -> set[str]:
    """Those whose names nothing outside the script's own lines depends on."""
    nodes = list(ast.walk(ast.parse(source)))
    names = {each.id for each in nodes if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Store)}
    names |= {each.arg for each in nodes if isinstance(each, ast.arg)}
    fixed = {each.arg for each in nodes if isinstance(each, ast.keyword)}
    fixed |= {each.name for each in nodes if isinstance(each, (ast.alias, ast.FunctionDef))}
    for node in (each for each in nodes if isinstance(each, (ast.JoinedStr, ast.ClassDef))):
        parts = [each for each in ast.iter_child_nodes(node) if not isinstance(each, ast.FunctionDef)]
        fixed |= {each.id for part in parts for each in ast.walk(part) if isinstance(each, ast.Name)}
    return names - fixed


def renamed(script: Path, folder: Path) -> Path:
    source = script.read_text()
    others = {name: f"v{number}" for number, name in enumerate(sorted(_variables(source)))}
    tokens = list(tokenize.generate_tokens(io.StringIO(source).readline))
    for index, token in enumerate(tokens):
        if token.string in others and tokens[index - 1].string != ".":
            tokens[index] = token._replace(string=others[token.string])
    (folder / script.name).write_text(tokenize.untokenize(tokens))
    return folder / script.name


def bytecode(script: Path, folder: Path) -> Path:
    compiled = folder / f"{script.stem}.pyc"
    py_compile.compile(str(script), str(compiled), f"/gone/{compiled.name}", doraise=True)
    return compiled


def fault_in(case: catalog.Case, disguise: str) -> str:
    with tempfile.TemporaryDirectory() as folder:
        for helper in case.path.parent.glob("_*.py"):
            shutil.copy(helper, folder)
        path = {"renamed": renamed, "bytecode": bytecode}[disguise](case.path, Path(folder))
        other = dataclasses.replace(case, path=path, says=[])  # a summary names variables
        if fault := trial.run(other, threading.Event()).fault(other):
            print(f"{case.name}, {disguise}: {fault}", flush=True)
        return fault


def main() -> int:
    cases, wrong = [each for each in catalog.all_cases() if "gpu" not in each.needs and not needs.missing(each)], 0
    for disguise in sys.argv[1:] or ["renamed", "bytecode"]:
        with ThreadPoolExecutor(4) as pool:
            faults = list(pool.map(fault_in, cases, [disguise] * len(cases)))
        print(f"{disguise}: the same verdict, cause and lines in {faults.count('')} of {len(cases)}", flush=True)
        wrong += any(faults)
    return wrong


if __name__ == "__main__":
    sys.exit(main())
