"""The loop IR as C++, with no needless parentheses, in lines that break at an expression's outermost joints."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from kogc.ir.code import (
    Assign,
    Barrier,
    Binary,
    Call,
    Conditional,
    Element,
    Expression,
    For,
    If,
    Lambda,
    Leave,
    Let,
    Prefix,
    Statement,
    Statements,
    Using,
    spelt_out,
)
from kogc.ir.index import Index

WIDTH = 120
_CONDITIONAL, _PREFIX, _POSTFIX = 1, 7, 8
_PRECEDENCE = {
    operator: level
    for level, operators in {0: "= +=", 2: "|| &&", 3: "== !=", 4: "< <= > >=", 5: "+ -", 6: "* / %"}.items()
    for operator in operators.split()
}
_COMPARISONS = 3, 4


class _Joint(NamedTuple):
    """Where a line may break, in place of `text`. One at a lower depth is preferred."""

    depth: int
    text: str = " "


class _Nested(NamedTuple):
    """What stands between braces, on lines of its own."""

    body: Statements
    may_join: bool = False  # a single statement may stay on the line


_Piece = str | _Joint | _Nested


def lines_of(statements: Iterable[Statement], indent: int = 0) -> Iterator[str]:
    for statement in statements:
        pieces = list(_statement(statement))
        if (whole := _on_one_line(pieces)) is not None and indent + len(whole) <= WIDTH:
            yield " " * indent + whole
            continue
        run: list[str | _Joint] = []
        for piece in pieces:
            if isinstance(piece, _Nested):
                yield from _wrapped([*run, "{"], indent)
                yield from lines_of(piece.body, indent + 2)
                run = ["}"]
            else:
                run.append(piece)
        yield from _wrapped(run, indent)


def filled(items: Iterable[str], indent: int = 2) -> Iterator[str]:
    """As many to a line as fit, each with a comma after it."""
    line = ""
    for item in items:
        if line and indent + len(line) + len(item) + 2 > WIDTH:
            yield " " * indent + line
            line = ""
        line += f" {item}," if line else f"{item},"
    yield " " * indent + line


def _on_one_line(pieces: Iterable[_Piece]) -> str | None:
    text = ""
    for piece in pieces:
        if not isinstance(piece, _Nested):
            text += piece if isinstance(piece, str) else piece.text
        elif piece.may_join and len(piece.body) == 1 and (inner := _on_one_line(_statement(piece.body[0]))):
            text += f"{{ {inner} }}"
        else:
            return None
    return text


def _wrapped(pieces: list[str | _Joint], indent: int) -> Iterator[str]:
    text, joints = "", list[tuple[int, _Joint]]()
    for piece in pieces:
        if isinstance(piece, _Joint):
            joints.append((len(text), piece))
        text += piece if isinstance(piece, str) else piece.text
    start, margin = 0, indent
    while margin + len(text) - start > WIDTH and (ahead := [each for each in joints if each[0] > start]):
        fitting = [each for each in ahead if margin + each[0] - start <= WIDTH] or ahead[:1]
        late = [each for each in fitting if each[0] - start > WIDTH // 3] or fitting[-1:]
        end, joint = min(late, key=lambda each: (each[1].depth, -each[0]))
        yield " " * margin + text[start:end]
        start, margin = end + len(joint.text), indent + 4
    yield " " * margin + text[start:]


def _statement(statement: Statement) -> Iterator[_Piece]:
    match statement:
        case Let(type, name, value):
            yield from (f"{type} {name} =", _Joint(3), *_expression(value), ";")
        case Using(name, type):
            yield from (f"using {name} = ", *_expression(type), ";")
        case Assign(place, value):
            yield from (*_expression(place), " =", _Joint(3), *_expression(value), ";")
        case Call():
            yield from (*_expression(statement), ";")
        case Leave(how, value):
            yield from (f"{how};",) if value is None else (f"{how} ", *_expression(value), ";")
        case Barrier():
            yield "b.sync();"
        case If(test, body, start):
            first = (*_statement(start), _Joint(0)) if start else ()
            yield from ("if (", *first, *_expression(test), ") ", _Nested(body))
        case For(start, test, step, body, rolled):
            yield from ("KOG_ROLLED " * rolled + "for (", *_statement(start), _Joint(0), *_expression(test), ";")
            yield from () if step is None else (_Joint(0), *_expression(step))
            yield from (") ", _Nested(body))


def _expression(value: Expression, least: int = 0, depth: int = 1) -> Iterator[_Piece]:
    """In parentheses, if it binds less tightly than `least`."""
    if isinstance(value, Index):
        value = spelt_out(value)
    if _precedence(value) < least:
        yield from ("(", *_expression(value, 0, depth + 1), ")")
        return
    match value:
        case Binary(left, operator, right):
            level = _PRECEDENCE[operator]
            # Comparisons are never chained. An index that is added needs no parentheses, since it cannot wrap.
            tighter = max(_COMPARISONS) + 1 if level in _COMPARISONS else level
            on_right = level if isinstance(right, Index) and operator == "+" else max(tighter, level + 1)
            yield from _expression(left, tighter, depth + (_precedence(left) > level))
            yield from (f" {operator}", _Joint(depth), *_expression(right, on_right, depth + 1))
        case Prefix(operator, inner):
            yield from (operator, *_expression(inner, _PREFIX, depth))
        case Conditional(test, yes, no):
            test_, yes_, no_ = (_expression(each, _CONDITIONAL + 1, depth + 1) for each in (test, yes, no))
            yield from (*test_, _Joint(depth), "? ", *yes_, _Joint(depth), ": ", *no_)
        case Element(array, index):
            yield from (*_expression(array, _POSTFIX, depth), "[", *_expression(index, 0, depth + 2), "]")
        case Call(function, arguments, brackets):
            yield function + brackets[0]
            for number, argument in enumerate(arguments):
                yield from (",", _Joint(depth + 1)) if number else (_Joint(depth + 4, ""),)
                yield from _expression(argument, 0, depth + 2)
            yield brackets[1]
        case Lambda(parameters, body):
            yield from (f"[&]({parameters}) ", _Nested(body, may_join=True))
        case _:
            yield str(value)


def _precedence(value: Expression) -> int:
    match value:
        case Binary():
            return _PRECEDENCE[value.operator]
        case Conditional():
            return _CONDITIONAL
    return _PREFIX if isinstance(value, Prefix) else _POSTFIX
