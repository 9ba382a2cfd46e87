"""What can be learnt from a family's spec even with a config that it refuses."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

from kogc.base import limits
from kogc.base.errors import KogcError
from kogc.frontend.declarations import WeightTable, parse_weight
from kogc.frontend.evaluator import Evaluator
from kogc.frontend.syntax import Syntax, parse
from kogc.ir.builder import Builder
from kogc.spec.config import Config
from kogc.spec.spec import Declaration, Spec, load_spec, shipped_specs

_DEFINITION = re.compile(r"^(?:#.*\n)*def (\w+).*\n(?:[ \t].*\n|\n)*", re.MULTILINE)


def families() -> dict[str, Spec]:
    """The shipped specs that describe no one model."""
    specs = {name: load_spec(path) for name, path in shipped_specs().items()}
    return {name: spec for name, spec in specs.items() if spec.model_types and not spec.config.values}


def functions(spec: Spec) -> dict[str, str]:
    """The text of each function that is not the library's, as last defined."""
    return {
        found[1]: found[0].rstrip() for code in spec.defines[1:] for found in _DEFINITION.finditer(code.text + "\n")
    }


def tensor_name(declaration: Declaration) -> str:
    """A weight's path with no `prefix`, and with `{}` for whatever is filled in where it is used."""

    def field(match: re.Match[str]) -> str:
        return match[1].split(",")[declaration.position] if "," in match[1] else "{}"

    return re.sub(r"\{([^{}]*)\}", field, declaration.prefix + parse_weight(declaration.code)[0])


class Probe:
    """Evaluates one of a spec's names at a time, as in the first layer."""

    def __init__(self, spec: Spec, config: Config) -> None:
        self.table = WeightTable()
        self.evaluator = Evaluator(spec, config, limits.DEFAULT_CONTEXT, Builder(spec.where), self.table)
        self.evaluator.builder.layer = 0
        for code in spec.defines:
            self.evaluator.run(parse(code, "program"), self.evaluator.root)

    def value(self, name: str) -> Any:
        """`name ?? null`, or null too if the config is refused."""
        where = self.evaluator.spec.where
        parts = tuple(Syntax("name", (each,), where) for each in (name, "null"))
        try:
            return self.evaluator.run(Syntax("fallback", parts, where), self.evaluator.root)
        except KogcError:
            return None


def reach(spec: Spec) -> dict[str, set[str]]:
    """Each name that `decode` and `require` can lead to, with what it takes from outside the spec with no `??`."""
    assert spec.decode is not None
    meanings = {each.parts[0]: each for code in spec.defines for each in parse(code, "program").parts}
    meanings |= {name: parse(code, "formula") for name, code in spec.params.items()}
    meanings |= {name: parse_weight(each.code)[1] for name, each in spec.weights.items()}
    meanings |= {name: parse(each.code, "state") for name, each in spec.state.items()}
    roots = (parse(spec.decode, "program"), *(parse(code, "formula") for code in spec.requires))
    meanings[""] = Syntax("program", roots, spec.where)
    reached, waiting = dict[str, set[str]](), [""]
    while waiting:
        if (name := waiting.pop()) not in reached:
            uses = list(_uses(meanings[name], "needed")) if name in meanings else []
            bound = {each for each, use in uses if use == "bound"}
            reached[name] = {each for each, use in uses if use == "needed"} - bound - meanings.keys()
            waiting += [each for each, _ in uses]
    return reached


def _uses(syntax: Syntax, use: str) -> Iterator[tuple[str, str]]:
    if syntax.kind == "name":
        yield syntax.parts[0].rstrip("'"), use
    elif syntax.kind in ("def", "parameter", "for", "size"):
        yield syntax.parts[0], "bound"
    elif syntax.kind == "call" and syntax.parts[0].parts == ("refuse",):
        use = "optional"
    first = {"assign": "bound", "fallback": "optional"}.get(syntax.kind, use)
    for position, part in enumerate(syntax.parts):
        if isinstance(part, Syntax):
            yield from _uses(part, use if position else first)
