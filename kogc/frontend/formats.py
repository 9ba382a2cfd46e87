"""The format in which a spec's `formats`, and a config's `quantization_config`, say that a matrix is stored."""

from __future__ import annotations

from typing import Any, NamedTuple

from kogc.formats import FORMATS
from kogc.formats.methods import is_skipped, scheme_of
from kogc.formats.scheme import Unsupported
from kogc.frontend.values import Mistake, describe


class Expected(NamedTuple):
    format: str | None = None
    is_reordered: bool = False  # its columns are loaded in the order of their groups


def format_of(module: str, value: Any) -> Expected:
    """`value` is null, a format's name, or a `quantization_config`, whose own skip list is honoured."""
    if value is None or (isinstance(value, str) and value in FORMATS):
        return Expected(value)
    if not isinstance(value, dict):
        raise Mistake(f"unknown format: {describe(value)} is none of {', '.join(FORMATS)}", value)
    try:
        scheme = scheme_of(value, module)
        return (
            Expected(scheme.format(), scheme.is_reordered) if scheme and not is_skipped(value, module) else Expected()
        )
    except Unsupported as error:
        raise Mistake(f"unsupported quantisation: {error}", value) from None
