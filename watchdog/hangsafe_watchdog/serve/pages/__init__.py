"""Web pages. Each is one file, with no script and nothing to fetch. Whatever comes from a job is escaped."""

from __future__ import annotations

import functools
import itertools
import re
import shlex
from pathlib import Path

import jinja2
from markupsafe import Markup, escape

from hangsafe._diagnosis.report import Frame, Report
from hangsafe._diagnosis.sites import Site
from hangsafe._diagnosis.text import printable
from hangsafe._diagnosis.vocabulary import duration

from .drawing import draw

_TIMING = {
    "deadlock": "proven after",
    "stalled": "no progress for",
    "slow": "waiting for",
    "killed": "after waiting",
}


def report_page(report: Report, json_url: str | None = None) -> str:
    """`json_url` is given when the page is served."""
    return render(
        "report.html",
        report=report,
        drawing=draw(report.chain),
        timing=_TIMING.get(report.verdict, "watched for"),
        json_url=json_url,
        served=json_url is not None,
    )


def render(template: str, **values: object) -> str:
    return _environment().get_template(template).render(values)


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
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        finalize=lambda value: value if isinstance(value, Markup) else printable(value),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["duration"] = duration
    environment.filters["prose"] = _with_code_spans
    environment.filters["folded"] = _folded
    environment.filters["words"] = lambda words: shlex.join(map(str, words))
    environment.tests["users"] = lambda frame: Site(frame.file, frame.line, frame.function).is_users
    return environment
