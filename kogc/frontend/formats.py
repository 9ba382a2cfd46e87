"""The format in which a spec's `formats`, and a config's `quantization_config`, say that a matrix is stored."""

from __future__ import annotations

from typing import Any, NamedTuple

from kogc.formats import FORMATS
from kogc.formats.methods import is_skipped, scheme_of
from kogc.formats.scheme import Unsupported
from kogc.frontend.values import Mistake, describe
from kogc.spec.config import Config

_TYPES = {"float16": "f16", "float32": "f32"}  # tools store scales in the model's type


class Expected(NamedTuple):
    format: str | None = None
    is_reordered: bool = False  # its columns are loaded in the order of their groups


def format_of(module: str, value: Any, config: Config) -> Expected:
    """`value` is null, a format's name, or a `quantization_config`, whose own skip list is honoured."""
    if value is None or (isinstance(value, str) and value in FORMATS):
        return Expected(value)
    if not isinstance(value, dict):
        raise Mistake(f"unknown format: {describe(value)} is none of {', '.join(FORMATS)}", value)
    try:
        scheme = scheme_of(value, module)
        if not scheme or is_skipped(value, module):
            return Expected()
        scale_type = _TYPES.get(str(config.values.get("dtype") or config.values.get("torch_dtype")), "bf16")
        return Expected(scheme.format(scale_type), scheme.is_reordered)
    except Unsupported as error:
        raise Mistake(f"unsupported quantisation: {error}", value) from None
