"""Keeps secrets out of reports, so that one can be attached to a bug report as it is."""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from .report import Report

MASK = "***"

_WORD_EDGE = r"(?:(?<![a-z])|(?![a-z])|(?-i:(?<=[a-z])(?=[A-Z])))"  # in snake_case, kebab-case or camelCase
_SECRET_NAME = re.compile(
    r"token(?!s|i[sz]er)|secret|passw|passphrase|credential|cookie|signature|private|apikey|accesskey|auth(?!or(?!iz))"
    rf"|{_WORD_EDGE}(keys?|pass|pwd|pat|sig|dsn|jwt|webhook){_WORD_EDGE}",
    re.IGNORECASE,
)
_VALUE = r"""("[^"]*"|'[^']*'|[^\s&;,]+)"""
_ASSIGNMENT = re.compile(rf"""(?<![\w.-])(?P<name>--[\w.-]+\s+(?!-)|[\w.-]+["']?\s*[=:]\s*)(?={_VALUE})""")
_NO_ASSIGNMENT = re.compile(r"[\w.-]+(\.py:\d|Error:|Exception:)")  # such as auth.py:12, or KeyError: 'name'
_LOGIN = re.compile(r"""(?P<before>(?<![\w-])(-[uU]|--(proxy-)?user)[\s=,"']*)[^\s:"'-][^\s:"']*:(?!//)[^\s"']+""")
_SECRET_SHAPES = [
    re.compile(r"(?P<before>://)[^/\s]+(?=@)"),  # the user and password in a URL
    re.compile(r"(?P<before>\b(Bearer|Basic) )[\w.~+/=-]+"),
    re.compile(
        r"(?P<before>\b)(hf_(?=[A-Za-z0-9]{16})|gh[opsu]_|github_pat_|glpat-|sk-|xox[abp]-|AKIA|ASIA|eyJ)[\w.-]{16,}"
    ),
    # A webhook's URL is its key.
    re.compile(r"""(?P<before>://([^/\s]*hooks?\b[^/\s]*/|[^\s"']*?/(\w*hooks?|bot(?=\d+:))/?))[^\s"']+"""),
    _LOGIN,
]
_SHORTEST_SECRET = 6


class Mask:
    """Masks text, or all the text in dataclasses, dicts and lists. `variables` are the job's."""

    def __init__(self, variables: Mapping[str, str]) -> None:
        named = (
            text for name, text in variables.items() if name not in ("PWD", "OLDPWD") and _SECRET_NAME.search(name)
        )
        self._secrets = sorted((text for text in named if len(text) >= _SHORTEST_SECRET), key=len, reverse=True)
        self._text = functools.cache(self._masked)

    def __call__(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._text(value)
        if isinstance(value, dict):
            return {name: self(item) for name, item in value.items()}
        if isinstance(value, list):
            return [self(item) for item in value]
        return replace(value, **self(vars(value))) if hasattr(value, "__dataclass_fields__") else value

    def variables(self, variables: Mapping[str, str]) -> dict[str, str]:
        return {name: MASK if _SECRET_NAME.search(name) else self(text) for name, text in variables.items()}

    def command(self, command: list[str]) -> list[str]:
        words = []
        for previous, word in zip(["", *command], command, strict=False):
            name, equals, _ = word.partition("=")
            is_option = re.fullmatch(r"-[\w.-]+", previous) and not word.startswith("--")
            if (is_option and _SECRET_NAME.search(previous)) or _LOGIN.fullmatch(f"{previous} {word}"):
                words.append(MASK)
            elif equals and re.fullmatch(r"[\w.+-]+", name) and _SECRET_NAME.search(name):
                words.append(f"{name}={MASK}")
            else:
                words.append(self(word))
        return words

    def _masked(self, text: str) -> str:
        """Masks the values of secret variables, anything shaped like a secret, and whatever follows a secret's name."""
        for secret in self._secrets:
            text = text.replace(secret, MASK)
        for shape in _SECRET_SHAPES:
            text = shape.sub(lambda match: match["before"] + MASK, text)  # a template needs an import, even at exit
        kept, position = [], 0
        for match in _ASSIGNMENT.finditer(text):
            is_secret = _SECRET_NAME.search(match["name"]) and not _NO_ASSIGNMENT.match(text, match.start())
            if match.start() >= position and is_secret:
                kept += [text[position : match.end()], MASK]
                position = match.end(2)
        return "".join([*kept, text[position:]])


def masked_report(report: Report, variables: Mapping[str, str]) -> Report:
    """Every report passes through here before anyone sees it. Its facts were masked as they were packed."""
    return replace(Mask(variables)(replace(report, facts=None)), facts=report.facts)
