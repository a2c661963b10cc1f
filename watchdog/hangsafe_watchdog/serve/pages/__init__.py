"""Web pages. Each is one file, with nothing to fetch. Whatever comes from a job is escaped."""

from __future__ import annotations

import base64
import functools
import hashlib
import itertools
import re
import shlex
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup, escape

from hangsafe._diagnosis.ranks.telling import ranks_text
from hangsafe._diagnosis.report import Frame, Report
from hangsafe._diagnosis.sites import Site
from hangsafe._diagnosis.text import printable, ranks_of
from hangsafe._diagnosis.vocabulary import duration

from .drawing import draw

_TEMPLATES = Path(__file__).with_name("templates")
_TIMING = {
    "deadlock": "proven after",
    "stalled": "no progress for",
    "slow": "waiting for",
    "killed": "after waiting",
}


def report_page(report: Report) -> str:
    """One file with no script, to be kept or sent."""
    return render("report.html", **report_values(report))


def report_values(report: Report) -> dict[str, Any]:
    return {"report": report, "drawing": draw(report.chain), "timing": _TIMING.get(report.verdict, "watched for")}


def render(template: str, served: bool = False, **values: object) -> str:
    return _environment().get_template(template).render(values, served=served, policy=policy(served))


@functools.cache
def policy(served: bool) -> str:
    """The Content-Security-Policy. A served page may run the one script that keeps it fresh."""
    digest = base64.b64encode(hashlib.sha256(_script().encode()).digest()).decode()
    refreshing = f"; script-src 'sha256-{digest}'; connect-src 'self'"
    return "default-src 'none'; style-src 'unsafe-inline'; img-src data:" + refreshing * served


@functools.cache
def _script() -> str:
    return (_TEMPLATES / "refresh.js").read_text()


def _with_zone(timestamp: str) -> str:
    found = re.fullmatch(r"(.{10})T(.{8})([+-]\d\d:\d\d)", timestamp)
    return f"{found[1]} {found[2]} UTC{found[3].removeprefix('+00:00')}" if found else timestamp


def _with_code_spans(text: str) -> Markup:
    return Markup(re.sub(r"`([^`]+)`", r"<code>\1</code>", str(escape(printable(text)))))


def _folded(frames: list[Frame]) -> list[Frame]:
    """A library without symbols gives runs of bare addresses, which would bury the lines that can be read."""
    kept: list[Frame] = []
    for (bare, file), run in itertools.groupby(frames, lambda each: (each.function.startswith("0x"), each.file)):
        group = list(run)
        kept += [Frame(f"{len(group)} frames with no symbols", file, 0, native=True)] if bare and group[1:] else group
    return kept


@functools.cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_TEMPLATES),
        autoescape=True,
        finalize=lambda value: value if isinstance(value, Markup) else printable(value),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["duration"] = duration
    environment.globals["script"] = Markup(_script())
    environment.filters["zoned"] = _with_zone
    environment.filters["ranks"] = ranks_text
    environment.filters["ranks_of"] = ranks_of
    environment.filters["prose"] = _with_code_spans
    environment.filters["folded"] = _folded
    environment.filters["words"] = lambda words: shlex.join(map(str, words))
    environment.tests["users"] = lambda frame: Site(frame.file, frame.line, frame.function).is_users
    return environment
