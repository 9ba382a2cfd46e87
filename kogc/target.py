"""A chip's facts and tuning, read from its YAML in targets/."""

from __future__ import annotations

import json
import logging
import os
import re
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, NamedTuple

from kogc.base import limits
from kogc.base.document import Item, Source, read_document
from kogc.base.errors import KogcError, SourceError, count_of, suggest
from kogc.base.files import DATA, read_text
from kogc.base.host import usable_cores
from kogc.formats import FORMATS

VENDORS = ("cpu", "nvidia", "amd")
NO_KEYS = ("ranks", "traced")  # of the YAML, though they are fields of a Target
LEAST_SLOTS = 4
_LEAST_SM = 80
_MOST_THREADS = 1024  # in a block, on both vendors
MOST_CPU_BLOCKS = 64  # memory is saturated long before
_MOST_GPU_TOKENS, _MOST_CPU_TOKENS = 8, 128  # in a step. On CDNA, 8 fill the matrix unit's columns
_MOST_PROMPT_TOKENS = 16384  # in a chunk, whose picks and queries are counted in 32 bits
# What a vendor's headers are written for, so that a hardware YAML cannot tune it.
_LAYOUT = (
    "tile_rows",
    "unit_bytes",
    "k_tile_columns",
    "quantised_columns",
    "quarters_together",
    "piece_bytes",
    "substreams",
)
_FIXED = {
    "cpu": (*_LAYOUT, "warp_lanes", "consumer_warps", "producer_warps", "attention_chunk"),
    "nvidia": (*_LAYOUT, "warp_lanes", "producer_warps"),
    "amd": (*_LAYOUT, "warp_lanes"),
}
log = logging.getLogger("kogc")


class Change(NamedTuple):
    """How a version of the hardware YAML differs from the one before. A cost is named as `costs.step_us`.

    A key whose old values no longer work is both removed and added.
    """

    added: tuple[str, ...] = ()  # an older file takes the value of the shipped target that is most like it
    removed: tuple[str, ...] = ()
    renamed: tuple[tuple[str, str], ...] = ()  # old and new


# Users' files and `compile` folders hold every earlier version, so a change to the keys needs a line here.
CHANGES: dict[int, Change] = {
    1: Change(),
    2: Change(
        added=(
            *("attention_prefetch_bytes", "tile_rows", "prompt_tokens", "node_gpus"),
            *("costs.warp_instructions_per_us", "costs.block_tflops", "costs.link_gb_s"),
        ),
        removed=("tile_rows",),
        renamed=(
            ("strands", "substreams"),
            ("step_columns", "k_tile_columns"),
            ("wide_ring_bytes", "least_ring_bytes"),
            ("costs.wide_instructions", "costs.token_instructions"),
        ),
    ),
}

Entries = dict[str, tuple[Item, Item]]
Range = tuple[float, float]  # on an idle chip, and while weights stream


@dataclass(frozen=True)
class Costs:
    """The cost model's constants. docs/explain.md describes each."""

    memory_gb: float
    datasheet_gb_s: float
    read_gb_s: float
    memory_us: float
    load_us: Range
    handoff_us: Range
    link_us: Range
    poll_gb_s: float
    block_poll_gb_s: float
    words_per_trip: float
    phase_us: float
    step_us: float
    sync_us: float
    instructions_per_us: float
    warp_instructions_per_us: float
    op_instructions: float
    attention_instructions: float
    token_instructions: float
    block_tflops: float
    link_gb_s: float
    of_formats: dict[str, float] = field(hash=False)  # by each one's `cost_key`, which is a key of the YAML

    def by_key(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "of_formats"} | self.of_formats


_OWN_COSTS = {each.name: each.type == "Range" for each in fields(Costs) if each.name != "of_formats"}
_FORMATS_COSTS = {each.cost_key: each.instructions._asdict() for each in FORMATS.values()}


@dataclass(frozen=True)
class Target:
    """docs/targets.md describes each field."""

    name: str
    vendor: str
    arch: str
    blocks: int
    shared_bytes: int
    tile_rows: int
    unit_bytes: int
    k_tile_columns: int
    panel_columns: int
    attention_chunk: int
    attention_splits: int
    attention_queries: int
    poll_words: int
    flight_bytes: int
    ring_bytes: int
    quantised_columns: int
    attention_words: int
    costs: Costs
    attention_prefetch_bytes: int = 0
    substreams: int = 1
    quarters_together: int = 1
    piece_bytes: int = 16
    slot_bytes: int = 64
    warp_lanes: int = 1
    consumer_warps: int = 1
    producer_warps: int = 0
    timeout_seconds: int = 60
    step_tokens: int = 1
    least_ring_bytes: int = 1
    prompt_tokens: int = 4096
    node_gpus: int = 8
    ranks: int = 1  # from `tp`, and no key of the YAML
    traced: bool = False  # from `bench --trace`, and no key either

    @property
    def sm(self) -> int:
        """The number of an NVIDIA architecture, such as 90 for sm_90a; else 0."""
        found = re.match(r"sm_(\d+)", self.arch)
        return int(found[1]) if found and self.vendor == "nvidia" else 0

    @property
    def grid(self) -> str:
        unit = ("thread" if self.vendor == "cpu" else "block") + "s" * (self.blocks > 1)
        return f"{self.ranks} ranks of " * (self.ranks > 1) + f"{self.blocks} {unit}"


def shipped_targets() -> dict[str, Path]:
    return {path.stem: path for path in sorted((DATA / "targets").glob("*/*.yaml"))}


def load_target(name: str | os.PathLike[str] | Target, blocks: int | None = None, ranks: int = 1) -> Target:
    if isinstance(name, Target):  # a card's own
        return with_blocks(replace(name, ranks=ranks), blocks, name.blocks)
    shipped, name = shipped_targets(), os.fspath(name) if isinstance(name, os.PathLike) else str(name)
    if name not in shipped and not os.path.isfile(name):
        known = f"; the targets are {', '.join(shipped)}, or the path of a hardware YAML"
        raise KogcError(f"unknown target `{name}`{suggest(name, shipped) or known}")
    target = _read(_source(shipped.get(name, Path(name))), ranks)
    return with_blocks(target, blocks, target.blocks)


def with_blocks(target: Target, blocks: int | None, on_chip: int) -> Target:
    if blocks is None:
        return target
    return replace(target, blocks=count_of("blocks", blocks, 1, limits.BLOCKS if target.vendor == "cpu" else on_chip))


def hardware_of(target: Target) -> dict[str, Any]:
    """The target as a hardware YAML. It lists only what is not shipped, so that a rebuild gets any better tuning."""
    base = nearest_shipped(target.name, target.vendor, target.arch)

    def changed(ours: dict[str, Any], usual: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in ours.items() if value != usual[key] and key not in NO_KEYS}

    hardware = {"kogc": max(CHANGES), "extends": base.name, "blocks": target.blocks}
    hardware |= changed(vars(target), vars(base))
    return hardware | ({"costs": changed(target.costs.by_key(), base.costs.by_key())} if "costs" in hardware else {})


def target_of(hardware: dict[str, Any], name: str, ranks: int) -> Target:
    """The inverse of `hardware_of`, for any version. Errors give `name` as the file."""
    return _read(Source(name, json.dumps(hardware, indent=1)), ranks)


def nearest_shipped(name: object, vendor: object, arch: object) -> Target:
    """Of the vendor's shipped targets: the one of that name, or else the first of that architecture, or the first."""
    shipped = shipped_targets()
    own = [load_target(each) for each, path in shipped.items() if path.parent.name == vendor] or [load_target("cpu")]
    return max(own, key=lambda each: (each.name == name, each.arch == arch))


def _source(path: Path) -> Source:
    return Source(str(path), read_text(path, limits.SPEC_BYTES))


def _entries(source: Source) -> tuple[Item, Entries]:
    """A file's keys, over those of the shipped target that it extends."""
    root, shipped, latest = read_document(source), shipped_targets(), max(CHANGES)
    version = latest if Path(source.name) in shipped.values() else 1
    given = root.entries("a target").get("kogc")
    if given and (type(version := given[1].value) is not int or version not in CHANGES):
        raise SourceError(
            given[1].where, f"this kogc reads hardware formats up to {latest}; a later one needs a later kogc"
        )
    changes = [change for number, change in CHANGES.items() if number > version]
    removed = [key for change in changes for key in change.removed]
    keys = [each.name for each in fields(Target) if each.name not in NO_KEYS]
    renamed = dict(pair for change in changes for pair in change.renamed)
    older = [key for key in (*removed, *renamed) if not key.startswith("costs.")]
    found = root.entries("a target", ["kogc", "extends", *keys, *older])
    found.pop("kogc", None)
    if "costs" in found:  # each overrides by itself
        known = [*_OWN_COSTS, *_FORMATS_COSTS, *(key[6:] for key in (*removed, *renamed) if key.startswith("costs."))]
        found |= {f"costs.{name}": entry for name, entry in found.pop("costs")[1].entries("`costs`", known).items()}
    entries = _migrated({renamed.get(key, key): entry for key, entry in found.items()}, changes)
    if "extends" not in entries:
        return root, entries
    parent = entries.pop("extends")[1]
    if (name := parent.text("`extends`").text) not in shipped:
        raise SourceError(parent.where, f"`{name}` is not a shipped target{suggest(name, shipped)}")
    return root, _entries(_source(shipped[name]))[1] | entries


def _migrated(entries: Entries, changes: list[Change]) -> Entries:
    """An older file's keys, as the latest version has them."""
    removed, added = {key for each in changes for key in each.removed}, {key for each in changes for key in each.added}
    if dropped := [key for key in entries if key in removed]:
        log.warning(f"{entries[dropped[0]][0].where.file}: this kogc ignores an older file's {', '.join(dropped)}")
    entries = {key: entry for key, entry in entries.items() if key not in removed}
    if "extends" in entries or not added:
        return entries
    like = nearest_shipped(*(entries[key][1].value if key in entries else None for key in ("name", "vendor", "arch")))
    usual = _entries(_source(shipped_targets()[like.name]))[1]
    return {key: entry for key, entry in usual.items() if key in added} | entries


def _costs(root: Item, items: dict[str, Item], vendor: str) -> Costs:
    if missing := [name for name in _OWN_COSTS if name not in items]:
        raise SourceError(root.where, f"the target lacks `costs: {missing[0]}`; extend a shipped target")
    values: dict[str, Any] = {key: by_vendor[vendor] for key, by_vendor in _FORMATS_COSTS.items()}
    for name, item in items.items():
        value, ranged = item.plain(), _OWN_COSTS.get(name, False)
        numbers = value if ranged and isinstance(value, list) else [value]
        if len(numbers) != 1 + ranged or not all(
            type(each) in (int, float) and 1e-6 <= each <= 1e12 for each in numbers
        ):
            wanted = "[idle, loaded]: two numbers" if ranged else "a number"
            raise SourceError(item.where, f"`{name}` must be {wanted} above 0")
        values[name] = tuple(sorted(map(float, numbers))) if ranged else float(value)
    of_formats = {key: values.pop(key) for key in _FORMATS_COSTS}
    return Costs(**values, of_formats=of_formats)


def _check_fixed(target: Target, root: Item, entries: Entries) -> None:
    like = nearest_shipped(target.name, target.vendor, target.arch)
    for key in _FIXED[target.vendor]:
        if getattr(target, key) != (fixed := getattr(like, key)):
            wanted = f"must be {fixed}" if fixed else "must be left out"
            where = entries[key][1].where if key in entries else root.where
            raise SourceError(
                where, f"`{key}` {wanted}: the headers for `vendor: {target.vendor}` are written for that"
            )
    if like.producer_warps and not target.producer_warps:
        raise SourceError(root.where, "the target lacks producer_warps")


def _check_warps(target: Target, root: Item, entries: Entries) -> None:
    warps, most = target.consumer_warps, _MOST_THREADS // target.warp_lanes
    where = entries["consumer_warps"][1].where if "consumer_warps" in entries else root.where
    if warps.bit_count() != 1:
        raise SourceError(where, "`consumer_warps` must be a power of two")
    if warps + target.producer_warps > most:
        raise SourceError(where, f"`consumer_warps` and `producer_warps` must add up to at most {most}, a full block")


def _read(source: Source, ranks: int) -> Target:
    root, entries = _entries(source)
    costs = {key[6:]: entries.pop(key)[1] for key in list(entries) if key.startswith("costs.")}
    values: dict[str, Any] = {key: item.value for key, (_, item) in entries.items()} | {"costs": costs}
    if values.get("blocks") == "cores":
        values["blocks"] = max(1, min(usable_cores(), MOST_CPU_BLOCKS) // ranks)
    for key, (_, item) in entries.items():
        value, top = values[key], limits.BLOCKS if key == "blocks" else 2**30
        if key in ("name", "vendor", "arch"):
            if not isinstance(value, str) or not re.fullmatch(r"[A-Za-z0-9][\w.-]{0,39}", value, re.ASCII):
                raise SourceError(item.where, f"`{key}` must be a short word of letters, digits, `_`, `.` and `-`")
            if key == "vendor" and value not in VENDORS:
                raise SourceError(item.where, f"unknown vendor `{value}`; the vendors are {', '.join(VENDORS)}")
        elif type(value) is not int or not 0 < value <= top:
            raise SourceError(item.where, f"`{key}` must be a whole number from 1 to {top:,}")
    if missing := [each.name for each in fields(Target) if each.name not in values and not hasattr(Target, each.name)]:
        raise SourceError(root.where, f"the target lacks {', '.join(missing)}")
    values["costs"] = _costs(root, costs, values["vendor"])
    target = Target(**values, ranks=ranks)
    if Path(source.name) not in shipped_targets().values():
        _check_fixed(target, root, entries)
    _check_warps(target, root, entries)
    if target.vendor == "nvidia" and target.sm < _LEAST_SM:
        raise SourceError(entries["arch"][1].where, f"`arch` must be sm_{_LEAST_SM} or later, which has `cp.async`")
    if target.ring_bytes % target.slot_bytes or target.ring_bytes < LEAST_SLOTS * target.slot_bytes:
        raise SourceError(entries["ring_bytes"][1].where, f"the ring must be {LEAST_SLOTS} or more whole slots")
    if target.step_tokens > (most := _MOST_GPU_TOKENS if target.producer_warps else _MOST_CPU_TOKENS):
        raise SourceError(entries["step_tokens"][1].where, f"`step_tokens` must be at most {most}")
    if target.prompt_tokens > _MOST_PROMPT_TOKENS:
        raise SourceError(entries["prompt_tokens"][1].where, f"`prompt_tokens` must be at most {_MOST_PROMPT_TOKENS:,}")
    return target
