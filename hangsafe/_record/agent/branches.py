"""What a loop's bytecode says of a turn that was traced."""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from dis import Instruction
    from types import CodeType

LEAVES, RETURNS = "leaves", "returns"
_ENDS = ("RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE")


def is_a_for_loop(code: CodeType, run: dict[int, int]) -> bool:
    """Its iterator is in no variable. Whatever a turn runs, it goes back no further than the head of its loop."""
    from opcode import EXTENDED_ARG, opmap

    return code.co_code[min(run) :: 2].lstrip(bytes([EXTENDED_ARG]))[0] == opmap["FOR_ITER"]


def ways_not_taken(code: CodeType, lines: set[int]) -> list[str]:
    """For each comparison on these lines: whether its other outcome leaves the loop, or returns to these lines."""
    import dis

    steps = list(dis.get_instructions(code))
    line_at = {offset: line for start, end, line in code.co_lines() for offset in range(start, end, 2)}
    numbers = {step.offset: number for number, step in enumerate(steps)}

    def after(number: int) -> list[int]:
        step = steps[number]
        jumps = [numbers[step.argval]] if step.opcode in dis.hasjrel or step.opcode in dis.hasjabs else []
        return jumps if _always_jumps(step) else [*jumps, number + 1]

    def outcome(start: int) -> str:
        own, queue = line_at[steps[start].offset], [start]
        for number in queue:
            if steps[number].opname in _ENDS or number + 1 == len(steps):
                return LEAVES
            onward = (each for each in after(number) if each not in queue)
            queue += [each for each in onward if line_at[steps[each].offset] not in lines - {own}]
        return RETURNS

    compares = (number for number, step in enumerate(steps) if step.opname == "COMPARE_OP")
    return [outcome(number) for number in compares if line_at[steps[number].offset] in lines]


def _always_jumps(step: Instruction) -> bool:
    return step.opname.startswith("JUMP") and "_IF_" not in step.opname
