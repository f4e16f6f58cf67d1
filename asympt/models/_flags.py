"""Finds the columns of zeros and ones that a formula's Python code adds up, and those that it negates.

pandas adds two booleans as `or`, and takes `~` of 0 and 1 to be -1 and -2.
"""

import ast
import re
from collections.abc import Collection, Iterable

_LOGIC = (ast.BitAnd, ast.BitOr, ast.BitXor, ast.Mult)


def _flags_in(nodes: Iterable[ast.expr], flags: Collection[str]) -> set[str] | None:
    """Those of `flags` that the expressions are made from, if all of them are truth values."""
    found: set[str] = set()
    for node in nodes:
        match node:
            case ast.Name(name) | ast.Call(ast.Name("Q"), [ast.Constant(str(name))]) if name in flags:
                inner: set[str] | None = {name}
            case ast.Compare():
                inner = set()
            case ast.UnaryOp(ast.Invert(), operand):
                inner = _flags_in([operand], flags)
            case ast.BinOp(left, operator, right) if isinstance(operator, _LOGIC):
                inner = _flags_in([left, right], flags)
            case _:
                inner = None
        if inner is None:
            return None
        found |= inner
    return found


def types_for_flags(expressions: Iterable[str], flags: Collection[str]) -> dict[str, type]:
    """`int` for each of `flags` that the Python `expressions` add up, and `bool` for each that they negate."""
    added: set[str] = set()
    negated: set[str] = set()
    for expression in expressions:
        code = re.sub(r"`([^`]*)`", lambda quoted: f"Q({quoted[1]!r})", expression)
        for node in ast.walk(ast.parse(code.strip(), mode="eval")):
            match node:
                case ast.UnaryOp(ast.Invert(), operand):
                    negated |= _flags_in([operand], flags) or set()
                case ast.BinOp(left, ast.Add() | ast.Sub(), right):
                    added |= _flags_in([left, right], flags) or set()
                case ast.Call(ast.Attribute(_, "add" | "subtract"), [left, right]):
                    added |= _flags_in([left, right], flags) or set()
    if both := added & negated:
        name = min(both)
        raise ValueError(f"The formula both adds {name!r} up and negates it with ~. Write ({name} == 0) for ~{name}.")
    return dict.fromkeys(added, int) | dict.fromkeys(negated, bool)
