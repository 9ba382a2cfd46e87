"""How much the report measures."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

import yaml

from kogc.base.files import DATA

Model = str | Path
_WORKLOADS = yaml.safe_load((DATA / "ir" / "gpu-report" / "workloads.yaml").read_text(encoding="utf-8"))


@dataclass(frozen=True)
class Plan:
    method: str = "measured"
    seconds: float = 540
    checkpoints: tuple[Path, ...] = ()
    positions: int = 256  # of each checkpoint's saved logits, at most

    flights: tuple[int, ...] = (4096, 8192, 16384, 32768, 49152, 65536, 98304, 131072)
    buffer_bytes: int = 2 << 30  # far beyond any cache
    streamed_bytes: int = 256 << 30  # long enough to outlast the hand-offs that it loads
    rounds: int = 2000

    swept: Model = DATA / "ir" / "swept.yaml"
    sweep: tuple[tuple[str, float], ...] = (  # a key, and a factor for the target's value
        *(("flight_bytes", factor) for factor in (0.5, 1.5, 2, 3)),
        ("attention_splits", 1 / 8),
        ("attention_chunk", 0.5),
        ("attention_chunk", 2),
        ("attention_prefetch_bytes", 1 / 2048),  # less than a line, so none
        ("consumer_warps", 0.5),
        ("panel_columns", 0.5),
        ("slot_bytes", 0.5),
        ("poll_words", 0.25),
    )
    checked_tokens: int = 144  # more than the longest chunk of attention

    dense: Model = _WORKLOADS["dense"]
    others: tuple[Model, ...] = tuple(_WORKLOADS["others"])
    prompt_tokens: int = 1000
    tokens: int = 128
    runs: int = 3

    reader: Model = _WORKLOADS["reader"]
    read_tokens: int = 8000
