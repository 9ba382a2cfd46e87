"""YAML read into a tree that remembers its positions, under YAML 1.2's scalar rules."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

import yaml

from kogc.base import limits
from kogc.base.errors import Location, SourceError, suggest

_WORDS = {"": None, "~": None, "null": None, "true": True, "false": False}
_INT = re.compile(r"[-+]?[0-9]{1,30}")
_BASED = re.compile(r"0x[0-9a-fA-F]{1,30}|0o[0-7]{1,30}")
_NOT_FINITE = re.compile(r"[-+]?\.(inf|Inf|INF)|\.(nan|NaN|NAN)")
_FLOAT = re.compile(r"[-+]?(\.[0-9]+|[0-9]+(\.[0-9]*)?)([eE][-+]?[0-9]+)?")


@dataclass(frozen=True)
class Source:
    """A file's name and its text."""

    name: str
    text: str


@dataclass(frozen=True)
class Code:
    """Text in the spec language, with the place at which each of its lines starts."""

    text: str
    starts: tuple[Location, ...]

    def locate(self, line: int = 1, column: int = 1) -> Location:
        start = self.starts[min(max(line, 1), len(self.starts)) - 1]
        return Location(start.file, start.line, min(start.column + column - 1, len(start.text) + 1), start.text)


@dataclass(frozen=True)
class Item:
    """A scalar (`code` is set), a list of items, or a mapping from text to (key, value) items."""

    value: Any
    where: Location
    code: Code | None = None
    size: int = 1
    depth: int = 1
    folded: bool = False  # YAML joined this scalar's lines into one

    def plain(self) -> Any:
        if isinstance(self.value, dict):
            return {name: value.plain() for name, (_, value) in self.value.items()}
        return [item.plain() for item in self.value] if isinstance(self.value, list) else self.value

    def entries(self, what: str, known: Collection[str] | None = None) -> dict[str, tuple[Item, Item]]:
        """The mapping's entries; with `known`, any other key is an error."""
        if self.value is None:
            return {}
        if not isinstance(self.value, dict):
            raise SourceError(self.where, f"{what} must be a mapping of keys to values")
        for name, (key, _) in self.value.items():
            if known is not None and name not in known:
                hint = suggest(name, known) or f"; the keys are {', '.join(known)}"
                raise SourceError(key.where, f"unknown key `{name}`{hint}")
        return self.value

    def items(self) -> list[Item]:
        """A list's items. A single value counts as a list of one."""
        return self.value if isinstance(self.value, list) else [] if self.value is None else [self]

    def text(self, what: str) -> Code:
        if self.code is None or not self.code.text.strip():
            hint = "" if self.code else " (quote it if it starts with `[` or `{`, or holds `: `)"
            raise SourceError(self.where, f"{what} must be text{hint}")
        return self.code

    def program(self, key: str) -> Code:
        if self.folded:
            raise SourceError(self.where, f"YAML joins these lines into one; write `{key}: |` to keep them apart")
        return self.text(f"`{key}`")


def read_document(source: Source) -> Item:
    reader = _Reader(source)
    try:
        return reader.document()
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        where = reader.at(mark.line, mark.column) if mark else reader.at(0, 0)
        notes = [f"{error.context} from line {error.context_mark.line + 1}"] if error.context_mark else []
        if "\t" in where.text[: where.column]:
            notes.append("indent with spaces, not tabs")
        elif "mapping values" in str(error.problem):
            notes.append("check the indentation; quote text that holds `: `, and put lines of code under `key: |`")
        elif "flow" in str(error.context):
            notes.append("inside `{...}` or `[...]`, quote any expression that holds `?`, `[`, `{` or `,`")
        raise SourceError(where, f"invalid YAML: {error.problem}", *notes) from None
    except yaml.reader.ReaderError as error:
        # The C parser counts its position in bytes, and the Python one in characters.
        found = yaml.reader.Reader.NON_PRINTABLE.search(source.text)
        before = source.text[: found.start() if found else 0]
        where = reader.at(before.count("\n"), len(before.rpartition("\n")[2]))
        raise SourceError(where, f"invalid YAML: {error.reason}") from None


def _scalar(text: str) -> object:
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    if _INT.fullmatch(text):
        return int(text)
    if _BASED.fullmatch(text):
        return int(text, 0)
    if _NOT_FINITE.fullmatch(text):
        return float(text.replace(".", ""))
    return float(text) if _FLOAT.fullmatch(text) else text


class _Reader:
    """Builds items from the parser's events, so that limits bite before anything is expanded."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.lines = source.text.split("\n")
        self.events: Iterator[Any] = yaml.parse(source.text, getattr(yaml, "CSafeLoader", yaml.SafeLoader))
        self.anchors: dict[str, Item] = {}
        self.nodes = 0

    def at(self, line: int, column: int) -> Location:
        return Location(self.source.name, line + 1, column + 1, self.lines[min(line, len(self.lines) - 1)])

    def document(self) -> Item:
        next(self.events)
        if isinstance(next(self.events), yaml.StreamEndEvent):
            raise SourceError(self.at(0, 0), "the file is empty")
        root = self.item(next(self.events), 1)
        next(self.events)
        if not isinstance(after := next(self.events), yaml.StreamEndEvent):
            raise SourceError(self.at(after.start_mark.line, 0), "the file must hold one YAML document")
        return root

    def item(self, event: Any, depth: int) -> Item:
        where = self.at(event.start_mark.line, event.start_mark.column)
        if isinstance(event, yaml.AliasEvent):
            item = self.anchors.get(event.anchor or "")
            if item is None:
                raise SourceError(where, f"alias `*{event.anchor}` has no finished anchor before it")
            self.count(item.size, depth + item.depth - 1, where)
            return item
        size = 1 + len(getattr(event, "value", "")) // 8
        self.count(size, depth, where)
        if event.tag is not None:
            raise SourceError(where, f"YAML tags such as `{event.tag}` are not allowed: a spec is plain data")
        if isinstance(event, yaml.ScalarEvent):
            folded = event.style == ">" or (not event.style and event.value not in where.text)
            item = Item(event.value if event.style else _scalar(event.value), where, self.code(event), size, 1, folded)
        else:
            children = []
            while not isinstance(child := next(self.events), yaml.CollectionEndEvent):
                children.append(self.item(child, depth + 1))
            value = children if isinstance(event, yaml.SequenceStartEvent) else self.mapping(children)
            deepest = max((child.depth for child in children), default=0)
            item = Item(value, where, None, 1 + sum(child.size for child in children), 1 + deepest)
        if event.anchor:
            self.anchors[event.anchor] = item
        return item

    def count(self, nodes: int, depth: int, where: Location) -> None:
        self.nodes += nodes
        if depth > limits.YAML_DEPTH:
            raise SourceError(where, f"the YAML nests past the limit of {limits.YAML_DEPTH} levels")
        if self.nodes > limits.YAML_NODES:
            raise SourceError(where, f"the YAML is over the limit of {limits.YAML_NODES:,} values, aliases expanded")

    def mapping(self, children: list[Item]) -> dict[str, tuple[Item, Item]]:
        entries: dict[str, tuple[Item, Item]] = {}
        for key, value in zip(children[::2], children[1::2], strict=True):
            name = key.text("a key").text
            if name == "<<":
                raise SourceError(key.where, "YAML's merge key `<<` is not supported; write the keys, or use `extends`")
            if name in entries:
                raise SourceError(key.where, f"duplicate key `{name}` (first on line {entries[name][0].where.line})")
            entries[name] = key, value
        return entries

    def code(self, event: Any) -> Code:
        line, column = event.start_mark.line, event.start_mark.column
        if event.style not in ("|", ">"):
            return Code(event.value, (self.at(line, column + bool(event.style)),))
        starts = []
        for number, text in enumerate(event.value.split("\n"), line + 1):
            whole = self.lines[min(number, len(self.lines) - 1)]
            starts.append(self.at(number, max(len(whole) - len(text), 0)))
        return Code(event.value, tuple(starts))
