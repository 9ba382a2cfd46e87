"""Runs each wrapper of a vendor's base.h on a device, so that a GPU can be compared with the emulator."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from kogc.abi.declarations import Declarations
from kogc.abi.structs import Launch
from kogc.codegen.config import config_text, target_constants
from kogc.codegen.headers import bundle, joined
from kogc.runtime.device import Device, Program
from kogc.target import Target
from kogc.toolchain import compile_into, toolchain_for

Results = dict[str, NDArray[np.uint32]]

_HEADER = Declarations("templates/gpu/selftest.h")
_CHECKS, _CHECK_WORDS = _HEADER.enumerators("Check"), _HEADER.constant("CHECK_WORDS")
# These are floats that hardware approximates, or sums in an order of its own. The rest must agree in every bit.
_INEXACT = ("exp2", "log2", "sqrt", "rsqrt", "div", "mma_bf16", "mma_f16", "mfma_bf16", "mfma_f16")
_TOLERANCE = 1e-5


def build(target: Target, folder: Path) -> Program:
    """Two blocks of two warps, the least in which every kind of exchange happens."""
    target, toolchain = replace(target, blocks=2, consumer_warps=2, producer_warps=0), toolchain_for(target)
    source, binary = folder / toolchain.SOURCE, folder / toolchain.BINARY
    program = Program(target, source, binary, toolchain.needs(target), target.shared_bytes, 0)
    config = config_text(target_constants(target) | {"SHARED_BYTES": target.shared_bytes})
    folder.mkdir(parents=True, exist_ok=True)
    compile_into(folder, joined(bundle('#include "selftest.h"\n', config, target)).encode("ascii"), target)
    return program


def run(program: Program, device: Device) -> Results:
    """What each check reported. The device is closed afterwards."""
    threads = program.target.blocks * program.entries[0].threads
    reports = np.zeros((len(_CHECKS), _CHECK_WORDS, threads), np.uint32)
    source = program.source.read_text(encoding="ascii")  # each vendor has only some of the checks
    try:
        (memory,) = device.ranks
        echoes, tokens = memory.share(np.zeros(threads, np.uint32))
        launch = Launch(
            streams=memory.put(_inputs(program.entries[0].threads)),
            channels=memory.zeros(8 * threads),
            logits=memory.zeros(reports.nbytes),
            tokens=tokens,
            stop=memory.share(np.array([0x5EED0000], np.uint32))[1],
        )
        device.launch([launch])
        device.join()
        memory.read(launch.logits, reports)
        probed = {name: report for name, report in zip(_CHECKS, reports, strict=True) if f"Check::{name}," in source}
        return probed | {"system_scope": echoes.copy()}
    finally:
        device.close()


def disagreements(found: Results, expected: Results) -> list[str]:
    def agree(name: str) -> bool:
        if name in _INEXACT:
            return np.allclose(found[name].view(np.float32), expected[name].view(np.float32), _TOLERANCE, _TOLERANCE)
        return np.array_equal(found[name], expected[name])

    return [name for name in expected if not agree(name)]


def _inputs(threads: int) -> NDArray[np.uint8]:
    """The header's `Input` for each thread. Matrices hold eighths, so their products add up exactly."""
    random = np.random.default_rng(0)

    def eighths(count: int) -> NDArray[np.float32]:
        return (random.integers(-32, 33, (threads, count)) / 8).astype(np.float32)

    def bf16(count: int) -> NDArray[np.uint16]:
        return (eighths(count).view(np.uint32) >> 16).astype(np.uint16)

    matrices = bf16(8), eighths(8).astype(np.float16), bf16(4), eighths(4).astype(np.float16)
    floats = random.uniform((0.01, -8, -6e-5), (100, 8, 6e-5), (threads, 3)).astype(np.float32)
    words = random.integers(2**32, size=(threads, 1), dtype=np.uint32)
    return np.hstack([part.view(np.uint8) for part in (*matrices, floats, words)])
