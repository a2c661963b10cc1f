"""What stacks say where records do not: which threads sat still, and how ranks differ."""

from __future__ import annotations

from .ranks.telling import ranks_text
from .report import Link, Party, Stack
from .sites import Site

_MOST_LINES = 12
_MOST_CLAUSES = 4


def sat_still(before: list[Stack], after: list[Stack]) -> list[Link]:
    """A line for each place in the user's code where threads were found both times."""
    earlier = {(each.threads[0].pid, each.threads[0].tid): _sites(each) for each in before}
    places: dict[tuple[Site, Site], list[Party]] = {}
    for stack in after:
        thread, sites = stack.threads[0], _sites(stack)
        own = next((site for site in sites if site.is_users), None)
        if own and earlier.get((thread.pid, thread.tid)) == sites:
            places.setdefault((own, sites[0]), []).append(Party(thread.tid, "thread", thread.name, thread.pid))
    links = []
    for (own, innermost), (first, *rest) in list(places.items())[:_MOST_LINES]:
        who = f"{first.name or 'a thread'} (pid {first.pid})" + f" and {len(rest)} more" * bool(rest)
        links.append(
            Link(0, f"{who} sat still" + f" in {_call(innermost)}" * (innermost != own), own.quoted(), [first])
        )
    return links


def ranks_apart(stacks: list[Stack], ranks: dict[int, int], in_libraries_only: bool = False) -> str:
    """Where their main threads' ways part. `ranks` is by pid."""
    mains = (each for each in stacks if each.threads[0].pid in ranks and _is_main(each))
    paths = {ranks[each.threads[0].pid]: _sites(each)[::-1] for each in mains}
    depth = next((depth for depth, level in enumerate(zip(*paths.values(), strict=False)) if len({*level}) > 1), None)
    if depth is None or (in_libraries_only and all(path[depth].is_users for path in paths.values())):
        return ""
    alike: dict[str, list[int]] = {}
    for rank, path in paths.items():
        place = path[depth]
        callee = f", which calls {path[depth + 1].function}" if path[depth + 1 :] and not place.is_users else ""
        alike.setdefault(f"at {place}" if place.is_users else f"in {_call(place)}{callee}", []).append(rank)
    groups = sorted(alike.items(), key=lambda item: len(item[1]))[:_MOST_CLAUSES]
    clauses = [f"{ranks_text(each)} {'is' if len(each) == 1 else 'are'} {where}" for where, each in groups]
    return f"The ranks' stacks part here: {'; '.join(clauses)}."


def _is_main(stack: Stack) -> bool:
    return stack.threads[0].tid == stack.threads[0].pid or stack.threads[0].name == "MainThread"


def _sites(stack: Stack) -> list[Site]:
    sites = (Site(each.file, each.line, each.function) for each in stack.frames if not each.native)
    return [site for site in sites if not site.is_hangsafes]


def _call(site: Site) -> str:
    package, _, _ = site.file.partition("-packages/")[2].partition("/")
    return f"{site.function} ({f'{package}: ' * bool(package)}{site})"
