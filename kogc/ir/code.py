"""The loop IR: a phase's statements and expressions, as one thread of a block runs them.

It is the last form before text, and is alike for every target. Phases whose statements are equal share one function.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from kogc.ir.index import Index


@dataclass(frozen=True, slots=True)
class Binary:
    left: Expression
    operator: str
    right: Expression


@dataclass(frozen=True, slots=True)
class Prefix:
    operator: str  # `*`, or a pointer's cast
    value: Expression


@dataclass(frozen=True, slots=True)
class Conditional:
    test: Expression
    yes: Expression
    no: Expression


@dataclass(frozen=True, slots=True)
class Element:
    array: Expression
    index: Expression


@dataclass(frozen=True, slots=True)
class Call:
    """Of a function or a type. In braces it makes a struct, and in angle brackets a type."""

    function: str
    arguments: tuple[Expression, ...]
    brackets: Literal["()", "{}", "<>"] = "()"


@dataclass(frozen=True, slots=True)
class Lambda:
    parameters: str
    body: Statements


# A string is a name, a member or a literal.
Expression = str | int | Index | Binary | Prefix | Conditional | Element | Call | Lambda


@dataclass(frozen=True, slots=True)
class Let:
    type: str
    name: str
    value: Expression


@dataclass(frozen=True, slots=True)
class Using:
    name: str
    type: Expression


@dataclass(frozen=True, slots=True)
class Assign:
    place: Expression
    value: Expression


@dataclass(frozen=True, slots=True)
class Leave:
    how: Literal["return", "continue"]
    value: Expression | None = None


@dataclass(frozen=True, slots=True)
class Barrier:
    """Among the block's consumer threads."""


@dataclass(frozen=True, slots=True)
class If:
    test: Expression
    body: Statements
    start: Let | None = None


@dataclass(frozen=True, slots=True)
class For:
    start: Let
    test: Expression
    step: Expression | None
    body: Statements
    rolled: bool = False  # the compiler must not unroll it


Statement = Let | Using | Assign | Call | Leave | Barrier | If | For
Statements = tuple[Statement, ...]


@dataclass(frozen=True)
class Function:
    """A kind of phase. What differs from layer to layer, it reads by name from its phase's row of addresses."""

    result: str
    addresses: tuple[str, ...]
    body: Statements


def call(function: str, *arguments: Expression) -> Call:
    return Call(function, arguments)


def templated(name: str, *arguments: object) -> str:
    return f"{name}<{', '.join(map(str, arguments))}>"


def total(first: Expression, *terms: Expression | None) -> Expression:
    """From left to right, without those that are None."""
    for term in terms:
        first = first if term is None else Binary(first, "+", term)
    return first


def returning(parameters: str, before: list[Statement], value: Expression) -> Lambda:
    return Lambda(parameters, (*before, Leave("return", value)))


def parts_of(code: object) -> Iterator[object]:
    """Every statement and expression in some code."""
    pending = [code]
    while pending:
        yield (part := pending.pop())
        if isinstance(part, Index):
            pending.append(spelt_out(part))
        else:
            pending += part if isinstance(part, tuple) else [getattr(part, n) for n in getattr(part, "__slots__", ())]


@functools.lru_cache(maxsize=4096)
def spelt_out(index: Index) -> Expression:
    terms: list[Expression] = []
    for digit, stride in index.terms:
        term = digit.variable if digit.divisor == 1 else Binary(digit.variable, "/", digit.divisor)
        term = term if digit.divisor * digit.size >= digit.extent else Binary(term, "%", digit.size)
        terms.append(term if stride == 1 else Binary(term, "*", f"{stride}{'ll' * (stride * digit.size >= 2**31)}"))
    return total(*terms, index.offset or None) if terms else index.offset
