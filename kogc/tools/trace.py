"""Turns a traced kernel's records into trace events for Perfetto, and into a summary."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kogc.api.engine import Engine
from kogc.base.output import write_files
from kogc.runtime.run import KernelBackend
from kogc.target import Target

TRACE_START = b'{"displayTimeUnit":"ns","traceEvents":['
MOST_SLICES = 500_000  # about 70 MB, which a browser still opens


class Shown(NamedTuple):
    tokens: int
    blocks: int  # of each rank
    slices: int


@dataclass(frozen=True)
class Trace:
    """Arrays are [rank, block, token, phase], and times are in nanoseconds from the first start."""

    target: Target
    phases: tuple[str, ...]
    emulated: bool
    first_position: int
    start: NDArray[np.int64]
    length: NDArray[np.int64]
    handoffs: NDArray[np.uint32]
    weights: NDArray[np.uint32] | None  # a CPU stalls on weights with no wait to time
    worked: NDArray[np.bool_]

    @staticmethod
    def of(records: NDArray[Any], target: Target, phases: tuple[str, ...], emulated: bool, last: int) -> Trace:
        """`records` run up to position `last`. Their first step gives only the start of the next."""
        ends, kept, on_cpu = records["end"], records[:, :, 1:], target.vendor == "cpu"
        times = ends.reshape(*ends.shape[:2], -1)[:, :, len(phases) - 1 :].copy()
        if not (on_cpu or emulated):  # each GPU has its own clock, and all leave a step within a link's latency
            barriers = ends[..., -1].min(axis=1)
            times -= np.sort(barriers - barriers[0])[:, barriers.shape[1] // 2, None, None]
        times -= times.min()
        start, length = times[..., :-1].reshape(kept.shape), np.diff(times).reshape(kept.shape)
        waits = kept["handoffs"], None if on_cpu else kept["weights"]
        return Trace(target, phases, emulated, last + 1 - kept.shape[2], start, length, *waits, kept["barriers"] > 0)

    @property
    def method(self) -> str:
        how = f"on {self.target.name} with {self.target.grid}"
        return f"emulated {how}: times only count readings of the clock" if self.emulated else f"measured {how}"

    def kinds(self) -> list[dict[str, Any]]:
        """Microseconds a token in each kind of phase, as a mean over all blocks, the longest first."""
        names = np.array([re.sub(r"^layer \d+: ", "", title) for title in self.phases])
        columns = {"us": self.length} | self._waits()
        means = {key: values.mean(axis=(0, 1, 2)) / 1000 for key, values in columns.items()}
        rows = [
            {"kind": name} | {key: float(values[names == name].sum()) for key, values in means.items()}
            for name in dict.fromkeys(names.tolist())
        ]
        return sorted(rows, key=lambda row: -row["us"])

    def summary(self) -> str:
        rows, waits = self.kinds(), list(self._waits())
        rows.append({"kind": "all"} | {key: sum(row[key] for row in rows) for key in ("us", *waits)})
        width = max(len(row["kind"]) for row in [*rows, {"kind": "phase"}])
        heads = ["readings" if self.emulated else "us", "share", "hand-offs", "weights"][: 2 + len(waits)]
        table = [["phase", *heads]]
        for row in rows:
            shares = [row["us"] / (rows[-1]["us"] or 1), *(row[key] / (row["us"] or 1) for key in waits)]
            table.append([row["kind"], f"{row['us']:,.1f}", *(f"{share:.0%}" for share in shares)])
        lines = [name.ljust(width) + "".join(cell.rjust(12) for cell in cells) for name, *cells in table]
        return "\n".join([f"a block's mean time a token, and the part spent waiting; {self.method}", *lines])

    def write(self, path: Path) -> Shown:
        """Too many slices cost first the earlier tokens, and then blocks, at even steps."""
        by_token, blocks = self.worked.sum(axis=(0, 1, 3)), self.target.blocks
        tokens = max(1, int((by_token[::-1].cumsum() <= MOST_SLICES).sum()))
        by_block = self.worked[:, :, -tokens:].sum(axis=(0, 2, 3))
        stride = next((each for each in range(1, blocks) if by_block[::each].sum() <= MOST_SLICES), blocks)
        events = (json.dumps(event, separators=(",", ":")).encode() for event in self._events(tokens, stride))
        write_files({path: TRACE_START + b"\n" + b",\n".join(events) + b"\n]}\n"})
        return Shown(tokens, len(by_block[::stride]), int(by_block[::stride].sum()))

    def _waits(self) -> dict[str, NDArray[Any]]:
        return {"handoffs_us": self.handoffs} | ({} if self.weights is None else {"weights_us": self.weights})

    def _events(self, tokens: int, stride: int) -> Iterator[dict[str, Any]]:
        """Viewers take the id 0 for the idle task, and a thread's id for the whole machine's."""
        waits, (ranks, blocks, recorded, _) = self._waits(), self.worked.shape
        for rank in range(ranks):
            yield {"ph": "M", "name": "process_name", "pid": rank + 1, "args": {"name": f"rank {rank}, {self.method}"}}
            for block in range(0, blocks, stride):
                ids = {"pid": rank + 1, "tid": ranks + 1 + rank * blocks + block}
                yield {"ph": "M", "name": "thread_name", **ids, "args": {"name": f"block {block:0{len(str(blocks))}}"}}
                for token in range(recorded - tokens, recorded):
                    phases = np.flatnonzero(self.worked[rank, block, token])
                    columns = (each[rank, block, token, phases] for each in (self.start, self.length, *waits.values()))
                    for phase, start, length, *waited in np.column_stack([phases, *columns]).tolist():
                        args = {key: value / 1000 for key, value in zip(waits, waited, strict=True)}
                        # A nanosecond short, so that no rounding makes it overlap the next.
                        times = {"ts": start / 1000, "dur": max(length - 1, 0) / 1000}
                        args["position"] = self.first_position + token
                        yield {"ph": "X", "name": self.phases[phase], **ids, **times, "args": args}


def read_trace(engine: Engine, prompt_tokens: int, tokens: int, emulated: bool) -> Trace:
    """The end of a traced engine's last generation, which ran so many steps after its prompt."""
    backend, steps = engine._backend, prompt_tokens + tokens
    assert isinstance(backend, KernelBackend)
    records, manifest = engine._inspect(backend.records)[:, :, -tokens - 1 :], backend.manifest
    return Trace.of(records, manifest.target, manifest.phases[: manifest.programs[0].phases], emulated, steps - 1)
