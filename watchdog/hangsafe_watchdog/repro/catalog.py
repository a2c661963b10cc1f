"""The cases and what each expects. A case is read as text, never imported. `docs/repro.md` has the format."""

from __future__ import annotations

import ast
import io
import re
import tokenize
from dataclasses import dataclass, field
from pathlib import Path

from hangsafe._base.settings import nearest
from hangsafe._diagnosis.schedule import Schedule

from ..console import UserError

LAUNCHERS = ("mpiexec", "torchrun")
_KEYS = ("expect", "needs", "ranks", "says", "env", "stall-after", "timeout", "modelled-on")
_HEADER = re.compile(r"#\s*repro ([\w-]+):\s*(.*?)\s*")
_BLAMED = re.compile(r"#\s*blamed\s*$")


@dataclass(eq=False)
class Case:
    """A script to run. One with no `verdict` is a user's own, of which nothing is expected."""

    path: Path
    title: str = ""
    verdict: str = ""  # "deadlock", "stalled" or "healthy"
    causes: list[str] = field(default_factory=list)
    blamed: list[int] = field(default_factory=list)
    says: list[str] = field(default_factory=list)
    needs: list[str] = field(default_factory=list)
    launcher: str = ""
    ranks: int = 1
    variables: dict[str, str] = field(default_factory=dict)
    stall_after: float | None = None
    timeout: float | None = None
    modelled_on: str = ""
    arguments: list[str] = field(default_factory=list)
    schedule: Schedule | None = None  # If so, `path` is the report that holds it.

    @property
    def name(self) -> str:
        return self.path.stem.replace("_", "-") if self.verdict else self.path.name

    @property
    def family(self) -> str:
        return self.path.parent.name

    @property
    def expected(self) -> str:
        return f"{self.verdict} {'|'.join(self.causes)}".strip()


def folder() -> Path:
    """A checkout's cases come first, because an editable install also has a copy that is only as new as the build."""
    here = Path(__file__).resolve().parent
    return here.parents[2] / "repro" if (here.parents[2] / "CMakeLists.txt").is_file() else here / "cases"


def paths() -> dict[str, Path]:
    return {path.stem.replace("_", "-"): path for path in sorted(folder().glob("*/[!_]*.py"))}


def all_cases() -> list[Case]:
    return [load(path) for path in paths().values()]


def find(word: str) -> list[Case]:
    """A case by its name, the cases of a family, or a script by its path."""
    known = paths()
    if (name := word.replace("_", "-")) in known:
        return [load(known[name])]
    if family := [path for path in known.values() if path.parent.name == word]:
        return [load(path) for path in family]
    if "/" in word or word.endswith(".py") or Path(word).is_file():
        return [load(Path(word).absolute())]
    closest = nearest(name, [*known, *(path.parent.name for path in known.values())])
    raise UserError(f"there is no case or file named {word!r}; did you mean {closest!r}? See `hangsafe repro list`")


def load(path: Path) -> Case:
    try:
        source = path.read_bytes()
        docstring = ast.get_docstring(ast.parse(source)) or ""
        tokens = list(tokenize.tokenize(io.BytesIO(source).readline))
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None
    except (SyntaxError, ValueError, tokenize.TokenError) as error:
        raise UserError(f"{path} is not a Python script: {error}") from None

    case = Case(path, title=docstring.partition("\n")[0])
    for token in (token for token in tokens if token.type == tokenize.COMMENT):
        if header := _HEADER.fullmatch(token.string):
            try:
                _set(case, header[1], header[2])
            except ValueError as error:
                raise UserError(f"{path}:{token.start[0]}: {error}") from None
        elif _BLAMED.search(token.string):
            case.blamed.append(token.start[0])
    if case.causes and not case.blamed:
        raise UserError(f"{path} expects a hang, so end each line that the report must name with `# blamed`")
    return case


def _set(case: Case, key: str, value: str) -> None:
    def parsed(pattern: str, expected: str) -> re.Match[str]:
        if not (match := re.fullmatch(pattern, value)):
            raise ValueError(f"`{key}` got {value!r}, expected {expected}")
        return match

    if key == "expect":
        match = parsed(r"healthy|(deadlock|stalled)\s+(\S+)", "`deadlock CAUSE`, `stalled CAUSE` or `healthy`")
        case.verdict, case.causes = (match[1], match[2].split("|")) if match[1] else ("healthy", [])
    elif key == "needs":
        case.needs += re.findall(r"[\w-]+", parsed(r"[\w, -]+", "`gpu` or names of modules")[0])
    elif key == "ranks":
        match = parsed(rf"({'|'.join(LAUNCHERS)})\s+([1-9]\d*)", "`mpiexec N` or `torchrun N`")
        case.launcher, case.ranks = match[1], int(match[2])
    elif key == "says":
        case.says.append(value)
    elif key == "env":
        match = parsed(r"(\w+)=(.*)", "NAME=VALUE")
        case.variables[match[1]] = match[2]
    elif key in ("stall-after", "timeout"):
        setattr(case, key.replace("-", "_"), float(parsed(r"(?=.*[1-9])\d*\.?\d+", "seconds above 0")[0]))
    elif key == "modelled-on":
        case.modelled_on = value
    else:
        raise ValueError(f"unknown key `{key}`; did you mean `{nearest(key, _KEYS)}`?")
