"""A CPU's costs, measured on this machine."""

from __future__ import annotations

import statistics
from collections.abc import Iterable
from dataclasses import replace

from kogc.abi.manifest import Manifest
from kogc.api.engine import Engine
from kogc.api.loader import Options, open_engine
from kogc.base import host
from kogc.base.files import DATA
from kogc.compiler.model import RANDOM, resolve
from kogc.formats import FORMATS
from kogc.target import Target
from kogc.tools.bandwidth import BandwidthProbe
from kogc.tools.bench import decode_speed

_ROUNDS, RATE_TOKENS = 3, 16


def measured_here(target: Target, formats: Iterable[str]) -> Target:
    """With this machine's memory, its bandwidth on as many threads, and the cost of a byte in each of these formats."""
    threads = target.blocks * target.ranks
    probe = BandwidthProbe(threads)
    rate = statistics.median(probe.measure() for _ in range(_ROUNDS))
    cycles = 1e6 * target.costs.instructions_per_us * threads
    of_formats = target.costs.of_formats | {
        FORMATS[name].cost_key: cycles / _code_rate(name, threads) for name in sorted(formats)
    }
    costs = replace(target.costs, memory_gb=host.memory_bytes() / 1e9, read_gb_s=rate / 1e9, of_formats=of_formats)
    return replace(target, costs=costs)


def rate_engine(name: str, threads: int) -> tuple[Engine, Manifest]:
    """Its weights come from memory, since a core does not wholly overlap its misses with its work."""
    model = resolve(DATA / "ir" / "rate.yaml", RANDOM, RATE_TOKENS + 2)
    model = replace(model, config=replace(model.config, values={"format": name, "bits": FORMATS[name].bits}))
    engine, manifest = open_engine(model, Options("cpu", blocks=threads))
    assert manifest
    return engine, manifest


def _code_rate(name: str, threads: int) -> float:
    """Bytes of codes a second."""
    engine, manifest = rate_engine(name, threads)
    with engine:
        speed = statistics.median(decode_speed(engine, 1, RATE_TOKENS) for _ in range(_ROUNDS))
    return speed * FORMATS[name].code_bytes(manifest.parameters)
