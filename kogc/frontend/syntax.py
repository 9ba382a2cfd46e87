"""The spec language's text, parsed into trees that point back into the YAML file."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

from lark import Lark, Token, Tree, UnexpectedCharacters, UnexpectedToken
from lark.indenter import DedentError, Indenter

from kogc.base import limits
from kogc.base.document import Code
from kogc.base.errors import Location, SourceError
from kogc.base.files import DATA


@dataclass(frozen=True, eq=False)
class Syntax:
    """A rule of ir/grammar.lark. Its parts are trees, token texts, or None where an option is absent."""

    kind: str
    parts: tuple[Any, ...]
    where: Location


class _Indenter(Indenter):
    NL_type = "_NL"
    OPEN_PAREN_types = ["LPAR", "LSQB"]  # noqa: RUF012
    CLOSE_PAREN_types = ["RPAR", "RSQB"]  # noqa: RUF012
    INDENT_type = "_INDENT"
    DEDENT_type = "_DEDENT"
    tab_len = 8

    def handle_NL(self, token: Token) -> Any:
        try:
            yield from super().handle_NL(token)
        except DedentError:
            raise DedentError(token.end_line, token.end_column) from None


@functools.cache
def _parser() -> Lark:
    grammar = (DATA / "ir" / "grammar.lark").read_text(encoding="utf-8")
    starts = ["program", "formula", "weight", "state"]
    return Lark(grammar, parser="lalr", start=starts, postlex=_Indenter(), propagate_positions=True)


@functools.lru_cache(maxsize=1024)
def parse(code: Code, start: str) -> Syntax:
    text = code.text + "\n" if start == "program" else code.text.replace("\n", " ")
    try:
        return _convert(_parser().parse(text, start=start), code, 1)
    except DedentError as error:
        raise SourceError(code.locate(*error.args), "syntax error: this indentation matches no line above") from None
    except UnexpectedCharacters as error:
        raise SourceError(code.locate(error.line, error.column), f"unexpected character {error.char!r}") from None
    except UnexpectedToken as error:
        names = {"_NL": "end of the line", "$END": "end of the text", "_INDENT": "indent", "_DEDENT": "indentation"}
        found = names.get(error.token.type, f"`{error.token[:40]}`")
        raise SourceError(
            code.locate(error.line or 1, error.column or 1), f"syntax error: unexpected {found}"
        ) from None


def _convert(tree: Tree[Token], code: Code, depth: int) -> Syntax:
    where = code.locate() if tree.meta.empty else code.locate(tree.meta.line, tree.meta.column)
    if depth > limits.SYNTAX_DEPTH:
        raise SourceError(where, f"this nests past the limit of {limits.SYNTAX_DEPTH} levels; name some of its parts")
    if tree.data == "binary" and isinstance(operator := tree.children[1], Token):
        where = code.locate(operator.line or 1, operator.column or 1)
    parts = [
        _convert(part, code, depth + 1) if isinstance(part, Tree) else None if part is None else str(part)
        for part in tree.children
    ]
    return Syntax(str(tree.data), tuple(parts), where)
