"""What the kernel's tests share."""

import os
import platform
import re
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import yaml
from hypothesis import HealthCheck, Phase, settings

from kogc.api.devices import open_device, program_of
from kogc.api.engine import Engine
from kogc.base.files import DATA
from kogc.compiler.kernels import ranks_of
from kogc.compiler.model import resolve
from kogc.compiler.pipeline import generate
from kogc.runtime.run import KernelBackend
from kogc.schedule.scheduler import make_schedule
from kogc.target import load_target
from kogc.toolchain import compile_into, cpu

CASES = Path(__file__).parent / "cases"
ROOT = DATA
TOLERANCES = {"reference": 1e-4, "cpu": 0.005, "gpu": 0.03}
emulated = pytest.mark.skipif((sys.platform, platform.machine()) != ("linux", "x86_64"), reason="needs the emulator")


def examples(count):
    """Hypothesis's settings, with no shrinking: every attempt would be another compile."""
    count *= int(os.environ.get("KOGC_TEST_SCALE", "1"))
    return settings(
        max_examples=count,
        deadline=None,
        database=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )


def golden(folder):
    with np.load(folder / "golden.npz") as saved:
        return saved["tokens"].tolist(), saved["logits"]


def assert_close(found, expected, tolerance):
    """The project's measure: per position, at the 90th percentile, with at most 2% of positions far out."""
    assert found.shape == expected.shape
    assert found.dtype == np.float32
    errors = np.linalg.norm(found - expected, axis=1) / np.linalg.norm(expected, axis=1)
    assert np.percentile(errors, 90) <= tolerance
    assert np.mean(errors > 3 * tolerance) <= 0.02


def _with_states(engine, tokens, first):
    """The logits from `first` on, and every rank's caches, bit for bit. The tokens before are read as a prompt."""
    backend = engine._backend
    state = backend.sequences.fresh().state
    for memory, address in zip(backend.device.ranks, state, strict=True):
        memory.write(address, 0, np.zeros(backend.manifest.sizes.state, np.uint8))
    logits, found = engine.logits(tokens, first), np.empty((len(state), backend.manifest.sizes.state), np.uint8)
    for memory, address, out in zip(backend.device.ranks, state, found, strict=True):
        memory.read(address, out)
    assert found.any()
    return logits, found.tobytes()


def assert_wide_equals_narrow(engine, tokens):
    """Gives the narrow steps' logits."""
    (logits, narrow), (last, wide) = (_with_states(engine, tokens, first) for first in (0, len(tokens) - 1))
    assert np.array_equal(last, logits[-1:])
    assert wide == narrow
    return logits


def changed_target(folder, name, **changes):
    """The path of a shipped target's YAML with some values replaced."""
    path = folder / f"{name}-changed.yaml"
    path.write_text(yaml.safe_dump({"extends": name, **changes}))
    return path


def planted(folder, model, target, tp=1, pattern=None, replacement=None):
    """An engine of 2 blocks a rank, whose source has been edited. A GPU's runs in the emulator."""
    resolved, chip = resolve(model), load_target(target, 2, tp)
    source, manifest = generate(resolved, chip, {})
    text, count = re.subn(pattern, replacement, source.decode()) if pattern else (source.decode(), 1)
    assert count, "the fault was not planted"
    (folder / manifest.source).write_text(text)
    if chip.vendor == "cpu":
        compile_into(folder, text.encode(), chip)
        manifest = replace(manifest, needs=cpu.needs(chip))
    device = open_device(program_of(folder, manifest), emulate=True)
    backend = KernelBackend(device, manifest, resolved.open_weights(), lambda *_: None)
    return Engine(lambda job: backend, chip.name, manifest.vocab, manifest.context, [])


def schedule_of(model, target="cpu", blocks=None, context=None, tp=None):
    resolved = resolve(model, context=context, weights=False)
    return make_schedule(
        resolved.graph, resolved.weight_formats({}), load_target(target, blocks, ranks_of(resolved, tp))
    )
