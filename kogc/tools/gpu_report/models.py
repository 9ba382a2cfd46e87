"""The jobs that run a model."""

from __future__ import annotations

import json
import shutil
import statistics
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kogc.api.engine import Engine
from kogc.api.loader import Options, open_engine
from kogc.base.errors import KogcError
from kogc.compiler.kernels import compile_cached
from kogc.compiler.model import RANDOM, resolve
from kogc.compiler.model import Model as Resolved
from kogc.target import load_target
from kogc.tools.bench import cache_bytes_per_token, decode_speed
from kogc.tools.check import TOLERANCES, Verdict, compare, read_golden, sample_tokens
from kogc.tools.check.kernel import logits_of
from kogc.tools.explain.account import account_for
from kogc.tools.gpu_report.plan import Model, Plan
from kogc.tools.trace import read_trace

_KEPT_ROWS = 16  # of the logits, one in so many leaves a job
_NO_TORCH = 3  # torch_baseline.py's status


class Timing(NamedTuple):
    us: float  # a token
    bytes_per_token: int
    logits: NDArray[np.float32]
    summary: str = ""  # of a trace
    slowness: float = 0  # a block's work in that trace, without its waits, over the cost model's


def random_model(model: Model, plan: Plan) -> Resolved:
    return resolve(model, RANDOM, plan.prompt_tokens + plan.tokens + 1)


def build(model: Resolved, options: Options) -> None:
    target = replace(load_target(options.target, options.blocks, options.tp or 1), traced=options.traced)
    compile_cached(model, target, model.open_weights())


def check(folder: Path, options: Options, plan: Plan) -> Verdict:
    tokens, expected = read_golden(folder / "golden.npz")
    tokens, expected = tokens[: plan.positions], expected[: plan.positions]
    with open_engine(resolve(folder), options)[0] as engine:
        found = (logits_of(engine, tokens, together=together) for together in (False, True))
        verdicts = [compare(each, np.asarray(expected), TOLERANCES["gpu"]) for each in found]
    return max(verdicts, key=lambda each: (not each.passed, each.error_p90))


def _logits(engine: Engine, plan: Plan) -> NDArray[np.float32]:
    return logits_of(engine, sample_tokens(plan.checked_tokens, engine.vocab))[::-_KEPT_ROWS]


def reference_logits(model: Model, plan: Plan) -> NDArray[np.float32]:
    with open_engine(random_model(model, plan), Options("reference"))[0] as engine:
        return _logits(engine, plan)


def time_model(model: Model, options: Options, plan: Plan, trace_file: Path | None = None) -> Timing:
    engine, manifest = open_engine(random_model(model, plan), options)
    assert manifest
    with engine:
        logits, again = (_logits(engine, plan) for _ in range(2))
        if not np.isfinite(logits).all() or not np.array_equal(logits, again):
            raise KogcError("its logits are not finite, or differ between two runs")
        speed = statistics.median(decode_speed(engine, plan.prompt_tokens, plan.tokens) for _ in range(plan.runs))
        size = manifest.weight_bytes_per_token + cache_bytes_per_token(manifest, plan.prompt_tokens, plan.tokens)
        if not trace_file:
            return Timing(1e6 / speed, size, logits)
        trace = read_trace(engine, plan.prompt_tokens, plan.tokens, plan.method != "measured")
        trace.write(trace_file)
    working = sum(row["us"] - row["handoffs_us"] - row["weights_us"] for row in trace.kinds())
    modelled = account_for(random_model(model, plan), manifest.target, {}, plan.prompt_tokens).idle
    slowness = working / (modelled.total("matrices") + modelled.total("attention") + modelled.total("maths"))
    return Timing(1e6 / speed, size, logits, trace.summary(), slowness)


def predict(model: Model, options: Options, hardware: Path, plan: Plan) -> list[float]:
    """The range of microseconds a token, from the costs in a hardware YAML."""
    target = load_target(options.target, options.blocks, options.tp or 1)
    chip = replace(target, costs=load_target(hardware).costs)
    facts = account_for(random_model(model, plan), target, {}, plan.prompt_tokens, lambda *_: chip).facts
    return sorted(1e6 / speed for speed in facts["predicted_tokens_per_s"])


def time_torch(model: Model, card: int, plan: Plan) -> dict[str, Any] | None:
    """With the first Python that has PyTorch for a GPU: kogc's own often has none."""
    script, config = Path(__file__).with_name("torch_baseline.py"), dict(random_model(model, plan).config.values)
    arguments = json.dumps(config), f"cuda:{card}", str(plan.prompt_tokens), str(plan.tokens)
    for python in dict.fromkeys(filter(None, (sys.executable, shutil.which("python3")))):
        result = subprocess.run([python, script, *arguments], capture_output=True, text=True, errors="replace")
        if result.returncode == 0:
            return dict(json.loads(result.stdout.splitlines()[-1]))
        if result.returncode != _NO_TORCH:
            raise KogcError(f"PyTorch failed: {result.stderr[-400:]}")
    return None
