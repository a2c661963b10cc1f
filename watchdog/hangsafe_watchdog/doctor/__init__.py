"""The checks of `hangsafe doctor`. They load nothing of CUDA's into this process, so a sick GPU cannot hang them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Finding:
    level: Literal["ok", "warning", "problem"]
    subject: str
    text: str
    fix: str = ""
