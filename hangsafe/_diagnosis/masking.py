"""Keeps secrets out of reports, so that one can be attached to a bug report as it is."""

from __future__ import annotations

import re

MASK = "***"

_WORD_EDGE = r"(?:(?<![a-z])|(?![a-z])|(?-i:(?<=[a-z])(?=[A-Z])))"  # in snake_case, kebab-case or camelCase
_SECRET_NAME = re.compile(
    r"token(?!s|i[sz]er)|secret|passw|passphrase|credential|cookie|signature|private|apikey|accesskey|auth(?!or(?!iz))"
    rf"|{_WORD_EDGE}(keys?|pass|pwd|pat|sig|dsn|jwt|webhook){_WORD_EDGE}",
    re.IGNORECASE,
)
_VALUE = r"""("[^"]*"|'[^']*'|[^\s&;,]+)"""
_ASSIGNMENT = re.compile(rf"""(?<![\w.-])(?P<name>--[\w.-]+\s+(?!-)|[\w.-]+["']?\s*[=:]\s*)(?={_VALUE})""")
_SECRET_SHAPES = [
    re.compile(r"(?<=://)[^/\s]+(?=@)"),  # the user and password in a URL
    re.compile(r"(?:(?<=Bearer )|(?<=Basic ))[\w.~+/=-]+"),
    re.compile(r"\b(hf_|gh[opsu]_|github_pat_|glpat-|sk-|xox[abp]-|AKIA|ASIA|eyJ)[\w.-]{16,}"),
]
_SHORTEST_SECRET = 6


def masked_variables(variables: dict[str, str], everything: dict[str, str]) -> dict[str, str]:
    return {name: MASK if _SECRET_NAME.search(name) else _masked(text, everything) for name, text in variables.items()}


def masked_command(command: list[str], variables: dict[str, str]) -> list[str]:
    words = []
    for previous, word in zip(["", *command], command, strict=False):
        name, equals, _ = word.partition("=")
        if re.fullmatch(r"-[\w.-]+", previous) and _SECRET_NAME.search(previous) and not word.startswith("--"):
            words.append(MASK)
        elif equals and re.fullmatch(r"[\w.+-]+", name) and _SECRET_NAME.search(name):
            words.append(f"{name}={MASK}")
        else:
            words.append(_masked(word, variables))
    return words


def _masked(text: str, variables: dict[str, str]) -> str:
    """Masks the values of secret variables, anything shaped like a secret, and whatever follows a secret's name."""
    for name, value in variables.items():
        if len(value) >= _SHORTEST_SECRET and name not in ("PWD", "OLDPWD") and _SECRET_NAME.search(name):
            text = text.replace(value, MASK)
    for shape in _SECRET_SHAPES:
        text = shape.sub(MASK, text)
    kept, position = [], 0
    for match in _ASSIGNMENT.finditer(text):
        if match.start() >= position and _SECRET_NAME.search(match["name"]):
            kept += [text[position : match.end()], MASK]
            position = match.end(2)
    return "".join([*kept, text[position:]])
