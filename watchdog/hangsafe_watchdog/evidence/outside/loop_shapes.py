"""What a loop's own code says about it: how it ends, and whether its turns do anything."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterable, Iterator

LoopNode = ast.For | ast.While
FunctionNode = ast.FunctionDef | ast.AsyncFunctionDef
Guard = ast.expr | ast.Try | None

_ENDLESS = re.compile(r"\b(count|cycle|repeat|iter)\(")
_CLOCK = re.compile(r"(\b|_)(time|monotonic|perf_counter|now|utcnow)(_ns)?\(")
_RETRY = re.compile(r"attempt|retr[yi]|tries|\btry|poll", re.IGNORECASE)
_TIMED_OUT = re.compile(r"Empty|Full|[Tt]imeout|BlockingIOError")
_QUITS = {"exit", "_exit", "quit"}
_TAKES = {"pop", "popleft", "popitem", "heappop", "next"}
_RESIZES = _TAKES | {"remove", "discard", "append", "appendleft", "add", "extend"}
_RUN_OUT = {"IndexError", "KeyError", "StopIteration"}
_PAUSES = {"sleep", "wait"}
_LOGS = {"print", "debug", "info", "warning", "log", "flush"}
_LOOKS = {"len", "str", "round", "time", "monotonic", "now", "strftime", "qsize", "is_set", "is_alive", "active_count"}
_TIMES = {"time", "monotonic", "perf_counter", "now", "utcnow", "total_seconds", "strftime", "int", "round", "str"}
_CONSUMES = _TAKES | {"read", "readline", "readinto", "recv", "get", "fetchone", "fetchmany"}


def ways_out(loop: LoopNode) -> list[bool]:
    """For each way that the loop can end, whether it gets there by itself: by a count or by the clock."""
    if any(isinstance(getattr(each, "value", None), ast.Yield) for each in _every_turn(loop.body)):
        return [True]  # its caller gets an item each time
    ways = [way for guard in _guards(loop.body, None) for way in _by_itself(guard, loop)]
    if isinstance(loop, ast.While):
        return ways if isinstance(loop.test, ast.Constant) else ways + _by_itself(loop.test, loop)
    if _ENDLESS.search(ast.unparse(loop.iter)):
        return ways
    return [True] if _works_through_items(loop) else [*ways, True]


def calls_what_advances(loop: LoopNode, functions: Iterable[FunctionNode]) -> bool:
    """Whether each turn, or a condition that ends it, calls a function of its file that counts or reads the clock."""
    guards = [*_guards(loop.body, None), loop.test if isinstance(loop, ast.While) else None]
    steps = [each for each in loop.body if isinstance(each, ast.Expr | ast.Assign)]
    called = {
        name
        for each in [*guards, *steps]
        if isinstance(each, ast.expr | ast.Expr | ast.Assign)
        for name in _called(each)
    }
    found = (each for each in functions if each.name in called)
    return any(_CLOCK.search(ast.unparse(each)) or any(map(_stepped_by, each.body)) for each in found)


def does_work(loop: LoopNode) -> bool:
    """Whether it calls more than a heartbeat would, and pauses on every turn rather than when it finds nothing."""
    is_paced = any(isinstance(each, ast.Expr) and _called(each) & _PAUSES for each in loop.body)
    return is_paced and not _has(loop, ast.Yield) and bool(_called(loop) - _PAUSES - _LOGS - _LOOKS)


def only_reports(loop: LoopNode) -> bool:
    """Whether it only pauses, logs and looks at things, and so can end nobody's wait."""
    if not isinstance(loop, ast.While) or not _called(loop) <= _PAUSES | _LOGS | _LOOKS:
        return False
    return all(isinstance(each, ast.Expr | ast.Pass) for each in loop.body) and not _has(loop, ast.Yield, ast.YieldFrom)


def only_asks_again(loop: LoopNode) -> bool:
    """Whether each turn asks the same question and logs only the answer, or how long it has waited."""
    if not isinstance(loop, ast.While) or _has(loop.test, ast.NamedExpr) or _called(loop.test) & _CONSUMES:
        return False
    # A value that the condition reads directly may be a count of someone else's progress.
    changing = (ast.Attribute, ast.Subscript, ast.Call, *([] if _called(loop.test) - {"len"} else [ast.Name]))
    calls = [each.value for each in loop.body if isinstance(each, ast.Expr) and isinstance(each.value, ast.Call)]
    logged = [each for call in calls if _name_of(call) not in _PAUSES for each in call.args]
    counts = [each for each in loop.body if _counts_turns(each)]
    own = {ast.unparse(name) for each in counts for name in _stepped_by(each)} | _states_in(loop.test)
    is_plain = len(calls) + len(counts) == len(loop.body) and all(_name_of(call) in _PAUSES | _LOGS for call in calls)
    values = (value for each in logged for value in _values_in(each))
    news = (each for each in values if ast.unparse(each) not in own and not _is_a_time(each))
    return is_plain and not any(_has(each, *changing) for each in news)


def _states_in(test: ast.expr) -> set[str]:
    """What it compares with words. Unlike a count, such a value does not change as the work goes on."""
    pairs = ((each.left, each.comparators[0]) for each in ast.walk(test) if isinstance(each, ast.Compare))
    return {ast.unparse(left) for left, right in pairs if all(map(_is_a_word, getattr(right, "elts", [right])))}


def _is_a_word(value: ast.expr) -> bool:
    return isinstance(value, ast.Constant) and isinstance(value.value, str)


def _counts_turns(statement: ast.stmt) -> bool:
    if isinstance(statement, ast.AugAssign):
        return isinstance(statement.value, ast.Constant | ast.Name)
    return isinstance(statement, ast.Assign) and _is_a_time(statement.value)


def _is_a_time(value: ast.expr) -> bool:
    return _CLOCK.search(ast.unparse(value)) is not None and _called(value) <= _TIMES


def _values_in(logged: ast.expr) -> list[ast.expr]:
    if isinstance(logged, ast.JoinedStr):
        return [each.value for each in logged.values if isinstance(each, ast.FormattedValue)]
    return [logged]


def _works_through_items(loop: ast.For) -> bool:
    """Unlike a retry, such a loop gets somewhere on each turn, though it may also stop early."""
    if _RETRY.search(f"{ast.unparse(loop.target)} {ast.unparse(loop.iter)}"):
        return False
    queue: list[ast.AST] = [*loop.body]
    for node in queue:
        if not (isinstance(node, ast.Call) and _name_of(node) in _PAUSES | _LOGS):
            queue += ast.iter_child_nodes(node)
    items = {each.id for each in ast.walk(loop.target) if isinstance(each, ast.Name)}
    return any(isinstance(each, ast.Name) and each.id in items for each in queue)


def _guards(nodes: Iterable[ast.AST], guard: Guard) -> Iterator[Guard]:
    """For each statement that leaves the loop, the test of the nearest `if`, or the `try` that ran out of items."""
    for node in nodes:
        if isinstance(node, ast.Break | ast.Return | ast.Raise):
            yield guard
        elif isinstance(node, ast.Expr) and _called(node) & _QUITS:
            yield guard
        elif isinstance(node, ast.Try):
            yield from _guards([*node.body, *node.orelse, *node.finalbody], guard)
            for handler in node.handlers:
                ran_out = handler.type is not None and ast.unparse(handler.type) in _RUN_OUT
                yield from _guards(handler.body, node if ran_out else guard)
        elif not isinstance(node, FunctionNode | ast.expr):
            yield from _guards(ast.iter_child_nodes(node), node.test if isinstance(node, ast.If) else guard)


def _by_itself(guard: Guard, loop: LoopNode) -> list[bool]:
    if guard is None:
        return [False]
    if isinstance(guard, ast.Try):
        return [any(_called(each) & _TAKES for each in guard.body)]
    if isinstance(guard, ast.BoolOp):
        return [way for each in guard.values for way in _by_itself(each, loop)]
    condition = ast.unparse(guard)
    if _CLOCK.search(condition) or f"{condition}.pop" in ast.unparse(loop):
        return [True]
    stepped = [name for each in _every_turn(loop.body) for name in _stepped_by(each)]
    stepped += [loop.target] if isinstance(loop, ast.For) else []
    # A call may ask the world, as `exists(name % attempt)` does.
    asks = _called(guard) - {"len"}
    return [not asks and any(_mentions(guard, name) for name in stepped)]


def _every_turn(body: list[ast.stmt]) -> Iterator[ast.stmt]:
    """A retry's handler runs on every turn but the last, and a timeout's on every turn that waits in vain."""
    for statement in body:
        if isinstance(statement, ast.If) and _has(statement, ast.Continue) and _called(statement) & _PAUSES:
            return  # the turns that pause get no further
        yield statement
        if isinstance(statement, ast.With | ast.AsyncWith):
            yield from _every_turn(statement.body)
        elif isinstance(statement, ast.Try):
            yield from _every_turn(statement.finalbody)
            is_retry = _has(statement, ast.Return, ast.Break)
            for handler in statement.handlers:
                if is_retry or (handler.type and _TIMED_OUT.search(ast.unparse(handler.type))):
                    yield from _every_turn(handler.body)


def _stepped_by(statement: ast.stmt) -> list[ast.expr]:
    """What it counts, lengthens, shortens or sets from the clock."""
    if isinstance(statement, ast.AugAssign):
        return [statement.target]
    if isinstance(statement, ast.Delete):
        return [each.value for each in statement.targets if isinstance(each, ast.Subscript)]
    if not isinstance(statement, ast.Assign | ast.Expr):
        return []
    value = statement.value
    methods = [each.func for each in ast.walk(value) if isinstance(each, ast.Call) and _name_of(each) in _RESIZES]
    stepped = [each.value for each in methods if isinstance(each, ast.Attribute)]
    # `state = refresh(state)` asks the world, and `busy = [each for each in busy if each.alive]` filters by it.
    if isinstance(statement, ast.Assign) and not _has(value, ast.comprehension):
        targets = [each for target in statement.targets for each in getattr(target, "elts", [target])]
        if _called(value) <= {"len", "min", "max"}:
            stepped += [each for each in targets if _mentions(value, each)]
        elif _CLOCK.search(ast.unparse(value)):
            stepped += targets
    return stepped


def _mentions(node: ast.expr, name: ast.expr) -> bool:
    return re.search(rf"(?<![\w.]){re.escape(ast.unparse(name))}(?!\w)", ast.unparse(node)) is not None


def _has(node: ast.AST, *kinds: type[ast.AST]) -> bool:
    return any(isinstance(each, kinds) for each in ast.walk(node))


def _called(node: ast.AST) -> set[str]:
    return {_name_of(each) for each in ast.walk(node) if isinstance(each, ast.Call)}


def _name_of(call: ast.Call) -> str:
    return call.func.attr if isinstance(call.func, ast.Attribute) else getattr(call.func, "id", "")
