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
from kogc.compiler.prompts import with_prompts
from kogc.target import load_target
from kogc.tools.bench import cache_bytes_per_token, decode_speed, first_token_seconds
from kogc.tools.check import TOLERANCES, Verdict, compare, read_golden, sample_tokens
from kogc.tools.check.kernel import logits_after_chunks, logits_of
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
    compile_cached(with_prompts(model, options.prompts), target, model.open_weights())


def check(folder: Path, options: Options, plan: Plan) -> Verdict:
    tokens, expected = read_golden(folder / "golden.npz")
    tokens, expected = tokens[: plan.positions], expected[: plan.positions]
    with open_engine(resolve(folder), options)[0] as engine:
        found = (logits_of(engine, tokens, together=together) for together in (False, True))
        verdicts = [compare(each, np.asarray(expected), TOLERANCES["gpu"]) for each in found]
        if (later := logits_after_chunks(engine, tokens, half := len(tokens) // 2)) is not None:
            verdicts.append(compare(later, np.asarray(expected[half:]), TOLERANCES["gpu"]))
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


def reader(plan: Plan) -> Resolved:
    return resolve(plan.reader, RANDOM, plan.read_tokens + 1)


def time_prompt(options: Options, plan: Plan) -> float:
    """Microseconds to the first token. The first prompt only warms the GPU."""
    with open_engine(reader(plan), options)[0] as engine:
        ids = sample_tokens(min(plan.checked_tokens, plan.read_tokens), engine.vocab)
        later, expected = logits_after_chunks(engine, ids, len(ids) - 1), logits_of(engine, ids, len(ids) - 1, True)
        if later is None or not compare(later, expected, TOLERANCES["gpu"]).passed:
            raise KogcError("a prompt's chunks do not give the logits that decoding's steps give")
        prompts = (sample_tokens(plan.read_tokens, engine.vocab, seed) for seed in range(1, plan.runs + 2))
        return 1e6 * statistics.median([first_token_seconds(engine, prompt) for prompt in prompts][1:])


def predict(model: Resolved, options: Options, hardware: Path, tokens: int) -> dict[str, Any]:
    """`explain`'s facts after so many tokens, from the costs in a hardware YAML."""
    target = load_target(options.target, options.blocks, options.tp or 1)
    chip = replace(target, costs=load_target(hardware).costs)
    return account_for(model, target, {}, tokens, lambda *_: chip).facts


def time_torch(model: Resolved, card: int, context: int, tokens: int) -> dict[str, Any] | None:
    """With the first Python that has PyTorch for a GPU, as kogc's own often has not. No tokens times a prompt."""
    script = Path(__file__).with_name("torch_baseline.py")
    arguments = json.dumps(dict(model.config.values)), f"cuda:{card}", str(context), str(tokens)
    for python in dict.fromkeys(filter(None, (sys.executable, shutil.which("python3")))):
        result = subprocess.run([python, script, *arguments], capture_output=True, text=True, errors="replace")
        if result.returncode == 0:
            return dict(json.loads(result.stdout.splitlines()[-1]))
        if result.returncode != _NO_TORCH:
            raise KogcError(f"PyTorch failed: {result.stderr[-400:]}")
    return None
