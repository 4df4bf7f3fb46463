"""A pickle parser that imports nothing, calls nothing, and hashes only the string keys of dictionaries.

`pickle.Unpickler` is unsafe even if `find_class` rejects everything: a few bytes make it allocate gigabytes for its
memo, or overflow the C stack while it hashes a nested tuple.
"""

import pickletools
from dataclasses import dataclass, field
from typing import Any

_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False}


@dataclass(eq=False, repr=False)
class PickleRecord:
    """An object that was not constructed: its opcode, its operands, and the items that were assigned to it."""

    opcode: str
    operands: list[Any]
    items: dict[str, Any] = field(default_factory=dict)


def parse_pickle(data: bytes) -> Any:
    """Parse `data`. Return numbers and strings as such, tuples and lists as lists, and others as PickleRecords."""
    stack: list[Any] = []
    mark_indices: list[int] = []
    memo: dict[str, Any] = {}
    for opcode, argument, _ in pickletools.genops(data):
        name, operand_types = opcode.name, opcode.stack_before
        if name == "MARK":
            mark_indices.append(len(stack))
            continue
        if name == "MEMOIZE" or name.endswith("PUT"):
            memo[str(len(memo) if argument is None else argument)] = stack[-1]
            continue
        start = (
            mark_indices.pop() - operand_types.index(pickletools.markobject)
            if pickletools.markobject in operand_types
            else len(stack) - len(operand_types)
        )
        operands = stack[start:]
        del stack[start:]
        if name == "STOP":
            return operands[0]
        if opcode.stack_after:
            stack.append(memo[str(argument)] if name.endswith("GET") else _build_value(name, argument, operands))
    return None


def _build_value(name: str, argument: Any, operands: list[Any]) -> Any:
    match name, operands:
        case "SETITEM" | "SETITEMS", [PickleRecord() as target, *pairs]:
            target.items.update(pair for pair in zip(pairs[::2], pairs[1::2], strict=True) if isinstance(pair[0], str))
            return target
        case "APPEND" | "APPENDS", [list() as sequence, *new_items]:
            sequence += new_items
            return sequence
        case "BUILD", [instance, _]:
            return instance
        case "GLOBAL", _:
            return PickleRecord("GLOBAL", argument.split(" ", 1))
        case "STACK_GLOBAL", _:
            return PickleRecord("GLOBAL", operands)
    if "TUPLE" in name or "LIST" in name:
        return operands
    return _CONSTANTS.get(name, PickleRecord(name, operands)) if argument is None else argument
