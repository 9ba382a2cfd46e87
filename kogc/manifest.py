"""`manifest.json`: all that the runtime needs to pack weights for a kernel and launch it, with no compiler.

Users keep these, so a change of meaning needs a new FORMAT and a migration in `Manifest.read`.
"""

from __future__ import annotations

import dataclasses
import functools
import json
import types
import typing
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from kogc.errors import KogcError
from kogc.files import read_json
from kogc.layout import Layout
from kogc.spec.document import Source
from kogc.target import Target
from kogc.weights import Weight

FORMAT = 1
FILE = "manifest.json"


# Each task's block, and the begin and count of each of its row sets.
Tasks = tuple[tuple[int, tuple[tuple[int, int], ...]], ...]


class Part(NamedTuple):
    """Rank r takes part `r // stride % parts` of an axis. Padding repeats the last row, or is columns of zeros."""

    axis: int  # of the piece's `shape`
    parts: int
    stride: int
    columns: bool


class Piece(NamedTuple):
    """A matrix in a product. Its axes are put in `order` (rows first), cut into `parts`, and broadcast to `shape`."""

    weight: int
    order: tuple[int, ...]
    repeated: tuple[bool, ...]  # for each axis of `shape`: the matrix lacks it, so its rows are streamed again
    shape: tuple[int, ...]
    row_set: int
    parts: tuple[Part, ...]


class Product(NamedTuple):
    """One phase's matrices. A task streams its rows of each piece, one after another."""

    layout: Layout
    deal: int
    pieces: tuple[Piece, ...]
    routes: int  # how many the step has announced by then
    experts: int  # the matrices among which a route picks, or 0; the pieces describe one
    picks: int  # where that route is in shared memory


class WideProduct(NamedTuple):
    """How a wide step streams a product. Its plan lists the experts from `picks` on, in shared memory."""

    routes: int  # how many it has planned by then
    picks: int
    slots: int  # of the route
    union: bool  # the list is [slot][turn], and else [token][slot]


class Region(NamedTuple):
    """Part of the state. A cache grows by `round_bytes` in every `round_tokens`, and wraps after `tokens`.

    An array has no tokens, since every step overwrites it.
    """

    offset: int
    bytes: int
    tokens: int = 0
    round_tokens: int = 1
    round_bytes: int = 0


class Table(NamedTuple):
    weight: int
    format: str
    offset: int


class Reading(NamedTuple):
    """What a step reads of a cache or a state: up to so many rows, of which one is added in so many steps."""

    rows: int
    row_bytes: int
    every: int


class Sizes(NamedTuple):
    """Bytes in each rank."""

    streams: int
    tables: int
    state: int
    mail: int
    inbox: int
    shared: int  # in each block


@dataclass(frozen=True)
class Manifest:
    target: Target
    tp: int
    context: int
    vocab: int
    rank_vocab: int  # the logits that each rank gives, padding included
    needs: dict[str, str]  # of the machine: its system and processor, or its oldest driver
    files: dict[str, str]  # each file's SHA-256
    source: str
    binary: str
    spec: tuple[Source, ...]
    config: dict[str, Any]
    checkpoint: str | None
    parameters: int
    weight_bytes_per_token: int
    cache_bytes: tuple[Reading, ...]
    handoffs_per_token: int
    blocking_collectives_per_token: int
    delayed_collectives_per_token: int
    sizes: Sizes
    weights: tuple[Weight, ...]
    ignored: tuple[str, ...]
    tables: tuple[Table, ...]
    deals: tuple[Tasks, ...]
    products: tuple[Product, ...]
    prompt_products: int  # those that a step with no logits streams
    phases: tuple[str, ...]
    # For reporting a time-out: each one's first word and name and, in the inbox, the words from each rank.
    mailboxes: tuple[tuple[int, str, int], ...]
    # A manifest without the rest has no wide step, and reuses no prefix.
    step_tokens: int = 1
    wide_products: tuple[WideProduct, ...] = ()
    wide_phases: tuple[str, ...] = ()
    regions: tuple[Region, ...] | None = None

    def text(self) -> str:
        """JSON with one entry of each long list on a line."""
        lines = [f'"format": {FORMAT}']
        for name, value in _encode(self).items():
            rows = isinstance(value, list) and len(value) > 1
            text = "[\n  " + ",\n  ".join(map(json.dumps, value)) + "\n ]" if rows else json.dumps(value)
            lines.append(f'"{name}": {text}')
        return "{\n " + ",\n ".join(lines) + "\n}\n"

    @staticmethod
    def read(folder: Path) -> Manifest:
        data = read_json(path := folder / FILE)
        if (version := data.pop("format", None)) != FORMAT:
            later = isinstance(version, int) and version > FORMAT
            raise KogcError(
                f"{path}: " + (f"format {version} needs a later kogc" if later else "this is not a kogc manifest")
            )
        try:
            return typing.cast(Manifest, _decoder(Manifest)(data))
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise KogcError(f"{path}: the manifest is damaged ({error}); compile the folder again") from None


def _encode(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        return {field.name: _encode(getattr(value, field.name)) for field in dataclasses.fields(value)}
    if hasattr(value, "_asdict"):
        return {name: _encode(each) for name, each in value._asdict().items()}
    return [_encode(each) for each in value] if isinstance(value, tuple) else value


@functools.cache
def _decoder(kind: Any) -> Callable[[Any], Any]:
    """A function that rebuilds a value of an annotated type from JSON, checking as it goes."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin is tuple and arguments[-1] is ...:
        each = _decoder(arguments[0])
        return lambda data: tuple(map(each, data))
    if origin is tuple:
        parts = [_decoder(argument) for argument in arguments]
        return lambda data: tuple(part(item) for part, item in zip(parts, data, strict=True))
    if origin is types.UnionType and typing.get_origin(arguments[0]) is tuple:
        present = _decoder(arguments[0])
        return lambda data: None if data is None else present(data)
    if origin is None and (hints := typing.get_type_hints(kind)):
        named = {name: _decoder(hint) for name, hint in hints.items()}
        return lambda data: kind(**{name: named[name](item) for name, item in data.items()})

    def checked(data: Any) -> Any:
        if not isinstance(data, kind if origin in (None, types.UnionType) else origin):
            raise TypeError(f"unexpected value {data!r:.40}")
        return data

    return checked
