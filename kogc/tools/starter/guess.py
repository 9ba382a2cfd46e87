"""Declarations for the tensors that a family does not account for, with axes guessed from their sizes."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import count

from kogc.base import limits
from kogc.checkpoint.headers import Header
from kogc.frontend.declarations import parse_weight
from kogc.ir.axes import Axis
from kogc.spec.config import Config
from kogc.spec.usage import mentioned
from kogc.tools.starter.family import Probe
from kogc.tools.starter.match import NUMBER, Match

NAME = re.compile(r"[A-Za-z_]\w{0,63}", re.ASCII)
_KEYWORDS = (
    "and axis bias context def elif else false for if in inf layer not null or pi pos return token transposed true"
)


@dataclass
class Group:
    """Tensors of one shape whose names differ only in their layer and expert."""

    pattern: str
    header: Header
    layers: set[int] = field(default_factory=set)
    experts: set[int] = field(default_factory=set)


@dataclass(frozen=True)
class Guesses:
    params: Mapping[str, str]  # axes that the family does not have
    weights: list[tuple[str, str, Group]]  # names, and their declaration
    outside: list[str]  # patterns of tensors that a spec can only ignore


def grouped(headers: Mapping[str, Header]) -> list[Group]:
    """A number that follows `experts` is an expert's. The first other one is a layer's."""
    groups: dict[tuple[str, tuple[int, ...]], Group] = {}
    for name, header in sorted(headers.items()):
        parts, numbers = name.split("."), dict[str, int]()
        for i, part in enumerate(parts):
            if NUMBER.fullmatch(part) and part == str(int(part)):
                axis = "expert" if i and "expert" in parts[i - 1] and len(header.shape) == 2 else "layer"
                if axis not in numbers:
                    numbers[axis], parts[i] = int(part), f"{{{axis}}}"
        group = groups.setdefault((pattern := ".".join(parts), header.shape), Group(pattern, header))
        for axis, number in numbers.items():
            (group.layers if axis == "layer" else group.experts).add(number)
    return list(groups.values())


def guess(match: Match, config: Config) -> Guesses:
    prefix, groups, outside = match.spec.prefix, list[Group](), dict[str, None]()
    for group in grouped(match.strays):
        name = group.header.name
        if not name.startswith(prefix):
            outside[re.sub(r"[^\w-]", "?", name.partition(".")[0][:100], flags=re.ASCII) + "*"] = None
        elif re.search(r"[\s\[{}]", name) or not _is_declarable(group):
            outside[re.sub(r"[^\w.-]", "?", name[:100], flags=re.ASCII) + "*" * (len(name) > 100)] = None
        else:
            groups.append(group)
    namer, weights = _Namer(match, config, groups), []
    paths = {group.pattern.removesuffix(".weight"): group for group in groups if _is_matrix(group)}
    biased = {
        group.pattern
        for group in groups
        if group.pattern.endswith((".bias", "_bias"))
        and (matrix := paths.get(group.pattern[:-5]))
        and matrix.header.shape[:-1] == group.header.shape
    }
    for group in (group for group in groups if group.pattern not in biased):
        path = group.pattern.removesuffix(".weight")
        shape, halves = namer.shape(group)
        name, bias = namer.name(path), " + bias" * bool({f"{path}.bias", f"{path}_bias"} & biased)
        names = f"{name}_1, {name}_2" if halves else name
        weights.append((names, f"{path.removeprefix(prefix)} {shape}{bias}", group))
    return Guesses(namer.params, weights, list(outside))


def _is_declarable(group: Group) -> bool:
    shape, pattern = group.header.shape, group.pattern
    fits = len(pattern) <= limits.NAME_LENGTH and len(shape) <= limits.AXES_PER_VALUE and 0 not in shape
    return fits and pattern.isprintable() and bool(pattern.removesuffix(".weight"))


def _is_matrix(group: Group) -> bool:
    shape = group.header.shape
    table = "emb" in group.pattern or re.fullmatch(r"[iu]\d+", group.header.format)
    return (len(shape) in (2, 3) and 1 not in shape[1:] and not table) or bool(group.experts)


class _Namer:
    def __init__(self, match: Match, config: Config, groups: list[Group]) -> None:
        spec, probe = match.spec, Probe(match.spec, config)
        self.taken = {*mentioned(spec), *spec.params, *spec.weights, *spec.state, *config.values, *_KEYWORDS.split()}
        self.taken -= match.lacking.keys()  # so that a tensor that has only moved overrides its old declaration
        self.params: dict[str, str] = {}
        self.options: dict[str, int] = {}  # extents and their sizes, the likeliest first
        keys = {
            key: value
            for key, value in match.unread.items()
            if type(value) is int and NAME.fullmatch(key) and probe.value(key) == Axis(key, value)
        }
        counts = [max(group.experts) + 1 for group in groups if group.experts]
        counts += [group.header.shape[0] for group in groups if _is_matrix(group) and len(group.header.shape) == 3]
        if counts:
            self.options["expert"] = counts[0]
            if probe.value("expert") != Axis("expert", counts[0]):
                named = (key for key in keys if keys[key] == counts[0] and "expert" in key)
                self.params["expert"] = next(named, str(counts[0]))
        # New tensors tend to replace those that are lacking, whole or two in one.
        for names in (match.lacking, spec.weights):
            found = {}
            for extent in (each for name in names if name in spec.weights for each in _extents(match, name)):
                if all(isinstance(probe.value(name), Axis) for name in extent):
                    found[", ".join(extent)] = math.prod(probe.value(name).size for name in extent)
            halves = {f"{text} | {text}": 2 * size for text, size in found.items() if "," not in text}
            for text, size in (found | halves if names is match.lacking else found | keys).items():
                self.options.setdefault(text, size)

    def shape(self, group: Group) -> tuple[str, bool]:
        """The shape's text, and whether it is cut in two."""
        extents, used = list[str](), {"expert"} if group.experts else set()
        for size in reversed(group.header.shape or (1,)):
            may_cut = len(extents) == 1 and _is_matrix(group)
            extents.insert(0, text := self._extent(size, group.pattern, used, may_cut))
            used.update(re.findall(r"[\w']+", text))
        *outputs, last = ["expert"] * bool(group.experts) + extents
        text = f"[{', '.join(outputs)}] <- [{last}]" if _is_matrix(group) else f"[{', '.join([*outputs, last])}]"
        return text, "|" in text

    def _extent(self, size: int, path: str, used: set[str], may_cut: bool) -> str:
        """An axis that shares a word with the tensor's path comes first."""
        if size == 1:
            return "1"
        fitting = [text for text, each in self.options.items() if each == size and (may_cut or "|" not in text)]
        words = set(re.split(r"[._]", path))
        for text in sorted(fitting, key=lambda text: words.isdisjoint(text.split("_"))):
            if used.isdisjoint(re.findall(r"\w+", text)):
                return text
        if not (text := next((text for text in fitting if NAME.fullmatch(text)), "")):
            self.params[text := f"size_{size}"] = str(size)
        while text in used:
            text += "'"
        return text

    def name(self, path: str) -> str:
        """The shortest end of the path that means nothing else."""
        words = [re.sub(r"\W", "_", part, flags=re.ASCII) for part in path.split(".") if "{" not in part]
        ends = ["_".join(words[-length:]) for length in range(1, min(len(words), 4) + 1)]
        free = (name for name in ends if NAME.fullmatch(f"{name}_1") and name and name not in self.taken)
        self.taken.add(name := next(free, "") or next(f"w{n}" for n in count() if f"w{n}" not in self.taken))
        self.taken |= {f"{name}_1", f"{name}_2"}
        return name


def _extents(match: Match, weight: str) -> Iterator[tuple[str, ...]]:
    """The axes of each side of a declaration, one by one and merged."""
    for shape in filter(None, parse_weight(match.spec.weights[weight].code)[1].parts[:2]):
        terms = [extent.parts[0] for extent in shape.parts]
        names = tuple(term.parts[0] for term in terms if term.kind == "name")
        yield from ((name,) for name in names)
        if len(names) == len(terms):
            yield names
