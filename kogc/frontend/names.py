"""What a name means where it is read, and which variables change nothing though they seem to."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from kogc.base.errors import Location, SourceError
from kogc.base.files import is_shipped
from kogc.frontend.values import Function, Scope, plain
from kogc.spec.config import Config
from kogc.spec.spec import Spec, layers

Kind = Literal["param", "weight", "state", "function", "built-in", "config key"]
_LIBRARY = 0


class Names:
    """The names outside any function. Files count from the library, 0, to the one that was asked for."""

    def __init__(self, spec: Spec, config: Config, built_in: Collection[str]) -> None:
        self.spec, self.config, self.built_in = spec, config, built_in
        self.functions: dict[str, Function] = {}
        self._files = {source.name: number for number, source in enumerate(spec.sources)}
        self._shipped = {_LIBRARY} | {number for name, number in self._files.items() if is_shipped(name)}
        self._declared: dict[str, list[int]] = {}
        self._defined: dict[str, list[int]] = {}
        self._states: dict[str, int] = {}
        for number, layer in enumerate(layers(spec)):
            for name in (*layer.params, *layer.weights, *layer.state):
                self._declared.setdefault(name, []).append(number)
            self._states = dict.fromkeys(layer.state, number) | self._states

    def define(self, name: str, function: Function) -> None:
        self.functions[name] = function
        self._defined.setdefault(name, []).append(self._files[function.syntax.where.file])

    def in_library(self, where: Location) -> bool:
        return self._files.get(where.file) == _LIBRARY

    def is_state_in(self, name: str, where: Location) -> bool:
        """Whether a file, or one that it extends, declares this state."""
        return name in self.spec.state and self._states[name] <= self._files[where.file]

    def is_known_in(self, name: str, where: Location) -> bool:
        """False for what only later files declare, which the author of this one cannot have meant."""
        files = [*self._declared.get(name, ()), *self._defined.get(name, ())]
        return not self.in_library(where) and min(files, default=0) <= self._files[where.file]

    def is_kogc_function(self, name: str) -> bool:
        """Whether only the library or a built-in function has this name."""
        own = name in self._declared or name in self.config.values or self._defined.get(name, [_LIBRARY])[-1]
        return not own and (name in self.functions or name in self.built_in)

    def value(self, name: str, where: Location) -> Kind | None:
        """What a name is when it is not called. A spec's own come first, then its config's, and kogc's last."""
        reader = self._files[where.file]
        declared, defined = self._declared.get(name, []), self._defined.get(name, [])
        own = any(file != _LIBRARY for file in (*declared, *defined))
        if not own and (reader not in self._shipped or not (declared or defined)) and name in self.config.values:
            return "config key"
        nearest = [max((file for file in files if file <= reader), default=-1) for files in (declared, defined)]
        if declared and nearest[0] >= nearest[1]:
            return self._declaration(name)
        return self.function(name)

    def function(self, name: str) -> Kind | None:
        return "function" if name in self.functions else "built-in" if name in self.built_in else None

    def may_replace_function(self, name: str) -> bool:
        """A param may hold a function, and so override one of an earlier file."""
        return name in self.spec.params and self._declared[name][-1] > self._defined.get(name, [-1])[-1]

    def _declaration(self, name: str) -> Kind:
        return "param" if name in self.spec.params else "weight" if name in self.spec.weights else "state"


@dataclass
class Variable:
    name: str
    value: Any
    where: Location  # of the statement that gave it this value


class _Reading(NamedTuple):
    step: int
    kind: str
    value: Any
    where: Location


class Shadows:
    """A variable is seen only by its own function. One that nothing reads, under a name that is read elsewhere, was
    meant to change the other, and would be ignored without a word."""

    def __init__(self, names: Names) -> None:
        self._names = names
        self._used: set[tuple[str, Location]] = set()
        self._readings: dict[str, _Reading] = {}  # the latest of each name that was no variable
        self._assigned: dict[tuple[str, Location], Variable] = {}
        self._suspects: dict[tuple[str, Location], _Reading] = {}

    def use(self, variable: Variable) -> Any:
        self._used.add((variable.name, variable.where))
        return variable.value

    def read_outside(self, name: str, kind: str, value: Any, where: Location, step: int) -> None:
        self._readings[name] = _Reading(step, kind, value, where)

    def assign(self, scope: Scope, variable: Variable, unpacked: bool = False) -> None:
        """What is unpacked from several values need not be wanted, so it may share an outer variable's name."""
        name, site = variable.name, (variable.name, variable.where)
        if not unpacked and name not in scope.maps[0] and name in scope:
            self._suspects[site] = _Reading(0, "variable", None, scope[name].where)
        scope[name] = self._assigned[site] = variable

    def leave(self, variables: Iterable[Variable], since: int) -> None:
        """Arguments and counters often go unused, so only what was read during the call or the loop counts."""
        for variable in variables:
            self._suspect(variable, since)

    def check(self) -> None:
        for variable in self._assigned.values():
            self._suspect(variable, 0)
        for (name, where), other in self._suspects.items():
            if (name, where) in self._used or not self._names.is_known_in(name, where):
                continue
            if other.kind == "variable":
                cause = f"nothing reads this `{name}`: a function cannot change a variable outside it, so return it"
            else:
                remedy = "pass it on" if other.kind == "built-in value" else "override it for the whole spec"
                remedy = "set it in `params`, where it may depend on `layer`" if other.kind == "param" else remedy
                cause = f"nothing reads this `{name}`, and it does not change the {other.kind} `{name}`; {remedy}"
            raise SourceError(where, cause, f"{other.where}: the other `{name}`: {other.where.text.strip()}")

    def _suspect(self, variable: Variable, since: int) -> None:
        if (other := self._readings.get(variable.name)) and other.step >= since:
            ours, theirs = plain(variable.value), plain(other.value)
            if not (ours is theirs or (isinstance(ours, int | float | str) and ours == theirs)):
                self._suspects[variable.name, variable.where] = other
