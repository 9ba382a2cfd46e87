"""What the kernel's tests share."""

import json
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

from kogc.compiler import ranks_of
from kogc.engine import Engine
from kogc.files import DATA
from kogc.model import resolve
from kogc.pipeline import generate
from kogc.runtime.devices import open_device, program_of
from kogc.runtime.kernel import KernelBackend
from kogc.schedule.scheduler import make_schedule
from kogc.spec.model import load_spec, shipped_specs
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


def checkpoint_folders(config):
    """The project's own cases, and those of a shipped family in the folder given with --checkpoints."""
    families = {name for path in shipped_specs().values() for name in load_spec(path).model_types}
    folders = {path.name: path for path in sorted(CASES.iterdir())}
    extra = config.getoption("--checkpoints")
    for path in sorted(extra.glob("*/config.json")) if extra else ():
        if json.loads(path.read_text())["model_type"] in families:
            folders[f"extra-{path.parent.name}"] = path.parent
    return folders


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
