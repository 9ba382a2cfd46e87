"""Engines, targets and schedules, changed as a test needs them."""

import platform
import re
import sys
from dataclasses import replace

import pytest
import yaml

from kogc.api.devices import open_device, program_of
from kogc.api.engine import Engine
from kogc.compiler.kernels import ranks_of
from kogc.compiler.model import resolve
from kogc.compiler.pipeline import generate
from kogc.runtime.run import KernelBackend
from kogc.schedule.scheduler import make_schedule
from kogc.target import load_target
from kogc.toolchain import compile_into, cpu

emulated = pytest.mark.skipif((sys.platform, platform.machine()) != ("linux", "x86_64"), reason="needs the emulator")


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
