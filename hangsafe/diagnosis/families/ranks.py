"""Causes and words for collectives among ranks and hosts."""

from __future__ import annotations

from ..rule import Rule
from ..vocabulary import Relation

CAUSES: list[Rule] = []
LABELS: dict[str, str] = {}
RELATIONS: dict[tuple[str, str], Relation] = {}
WAITS: dict[str, str] = {}
DOINGS: dict[str, str] = {}
