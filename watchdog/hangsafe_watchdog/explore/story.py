"""A run's switches in words. The source text that is read here shapes only the words."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import Any

from hangsafe._diagnosis.schedule import Switch
from hangsafe._diagnosis.sites import Site
from hangsafe._diagnosis.vocabulary import listed

from .plans import Run, site_in

_TAKEN = re.compile(r"^with ([\w., \[\]]+?)(?: as \w+)?:|([\w.]+)\.acquire\(")


def told(run: Run) -> list[Switch]:
    names = dict(run.names)
    switches, said = [], set()
    for switch, facts in zip(run.made(), run.switches, strict=True):
        text = _sentence(switch, facts, names)
        quoted = switch.site and switch.site.quoted()
        switches.append(replace(switch, site=quoted, text=f"Again: {text}" if text in said else text))
        said.add(text)
    return switches


def _sentence(switch: Switch, facts: dict[str, Any], names: dict[str, str]) -> str:
    thread, to = names[switch.thread], names[switch.to]
    where = _at(switch.site, site_in(facts["users_site"]))
    if switch.visit > 1 and switch.moment == "line":
        where += f" (visit {switch.visit})"
    held = _lock_names(facts["held"])
    holding = f", holding {held}" if held else ""
    other = _at(site_in(facts["other_site"]))

    if switch.expired:
        expiry = f"{names[switch.expired]}'s {'sleep ended' if facts['was_sleep'] else 'timeout expired'}{other}"
        if switch.moment == "end":
            expiry += f" as {thread} ended"
        elif switch.expired != switch.thread:
            state = f"held {held}" if held else "waited" if switch.moment == "wait" else "was"
            expiry += f" while {thread} {state}{where}"
        return f"{expiry}." if switch.to == switch.expired else f"{expiry}, but {to} ran first."
    goes_on = f"{to} went on{other.replace(' at ', ' from ', 1)}" if other else f"{to} began"
    if switch.moment == "end":
        return f"When {thread} ended, {goes_on}."
    if switch.moment in ("wait", "native"):
        return f"While {thread} waited{where}{holding}, {goes_on}."
    return f"{thread} was paused{where}{holding}, and {goes_on}."


def _at(site: Site | None, users_site: Site | None = None) -> str:
    if site is None:
        return ""
    return f" at {site}" + (f", called from {users_site}" if users_site and users_site != site else "")


def _lock_names(places: list[list[Any] | None]) -> str:
    """As the lines that took them spell them. A lock that a queue took for itself has no such line."""
    names: dict[str, None] = {}
    for place in places:
        if place and (match := _TAKEN.search(Site(*place).quoted().code)):
            spelt = [name.strip() for name in (match[1] or match[2]).split(",")]
            names |= dict.fromkeys(spelt[: places.count(place)])
    return listed(list(names)) if names else ""
