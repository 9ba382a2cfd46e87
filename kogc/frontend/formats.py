"""The format in which a spec's `formats`, and a config's `quantization_config`, say that a matrix is stored."""

from __future__ import annotations

import fnmatch
import functools
import re
from typing import Any

from kogc.formats import FORMATS, SCALED
from kogc.frontend.values import Mistake, describe

_SKIP_LISTS = ("modules_to_not_convert", "ignored_layers", "ignore")
_MOST_REPEATS = 3  # in a pattern from a config; with no repeated group either, matching is quick


def format_of(module: str, value: Any) -> str | None:
    """`value` is null, a format's name, or a `quantization_config`, whose own skip list is honoured."""
    if value is None or (isinstance(value, str) and value in FORMATS):
        return value
    if not isinstance(value, dict):
        raise Mistake(f"unknown format: {describe(value)} is none of {', '.join(FORMATS)}", value)
    name, lists = _method(value), [value.get(key) or [] for key in _SKIP_LISTS]
    if not all(isinstance(each, list) and all(isinstance(pattern, str) for pattern in each) for each in lists):
        raise Mistake("a quantisation's list of modules to skip must hold text", value)
    try:
        return None if any(_skipped(tuple(patterns)).match(module) for patterns in lists) else name
    except re.error as error:
        raise Mistake(f"a quantisation's list of modules to skip has a bad pattern ({error})", value) from None


def _method(config: dict[str, Any]) -> str:
    if name := next((name for name, facts in SCALED.items() if facts.is_meant_by(config)), None):
        return name
    raise Mistake(f"unknown quantisation; kogc reads {', '.join(each.title for each in SCALED.values())}", config)


@functools.lru_cache(maxsize=16)
def _skipped(patterns: tuple[str, ...]) -> re.Pattern[str]:
    """An entry is `re:` and a regular expression, or else names a module that may have a parent and children."""
    parts = []
    for pattern in patterns:
        if pattern.startswith("re:"):
            if (
                re.search(r"\)[*+{]", pattern)
                or len(re.findall(r"[*+{?]", pattern)) > _MOST_REPEATS
                or pattern.count("|") > 16
            ):
                raise re.error("it repeats too much")
            parts.append(pattern[3:])
        else:
            parts += [fnmatch.translate(form.format(pattern)) for form in ("{}", "{}.*", "*.{}")]
    return re.compile("|".join(f"(?:{part})" for part in parts) or "(?!)")
