"""Runs each wrapper of a vendor's base.h on a device, so that a GPU can be compared with the emulator."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from kogc.abi.structs import Launch
from kogc.base.files import DATA
from kogc.runtime.device import Device, Program
from kogc.target import Target
from kogc.toolchain import compile_into, toolchain_for

Results = dict[str, NDArray[np.uint32]]

_COMMON = (
    "opaque", "floor", "exp2", "log2", "sqrt", "rsqrt", "div", "half_to_float", "float_to_half", "blend", "fma_halves",
    "any_lane", "first_lane", "lane_xor", "other_half", "store_flag", "shared_add", "device_scope", "load_uniform",
    "subnormals",
)  # fmt: skip
_CHECKS = {
    "nvidia": (*_COMMON, "mbarrier", "slots", "copy_bulk", "load_matrices", "widen_fp8", "mma_bf16", "mma_f16"),
    "amd": (*_COMMON, "halve_shorts", "load_once", "release_to_block", "mfma_bf16", "mfma_f16"),
}
# These are floats that hardware approximates, or sums in an order of its own. The rest must agree in every bit.
_INEXACT = ("exp2", "log2", "sqrt", "rsqrt", "div", "mma_bf16", "mma_f16", "mfma_bf16", "mfma_f16")
_TOLERANCE = 1e-5
_CHECK_WORDS = 6


def build(target: Target, folder: Path) -> Program:
    """Two blocks of two warps, the least in which every kind of exchange happens."""
    target, toolchain = replace(target, blocks=2, consumer_warps=2, producer_warps=0), toolchain_for(target)
    source, binary = folder / toolchain.SOURCE, folder / toolchain.BINARY
    program = Program(target, source, binary, toolchain.needs(target), target.shared_bytes, 0)
    tuning = "blocks", "warp_lanes", "shared_bytes", "attention_chunk", "timeout_seconds"
    constants = {name.upper(): getattr(target, name) for name in tuning}
    constants |= {"THREADS": program.threads, "CHECK_WORDS": _CHECK_WORDS}
    parts = [
        _header(f"targets/{target.vendor}/base.h"),
        "namespace kog {",
        *(f"constexpr int {name} = {value};" for name, value in constants.items()),
        f"enum class Check {{ {', '.join(_CHECKS[target.vendor])} }};",
        _header("templates/launch.h"),
        "}  // namespace kog",
        _header("templates/gpu/selftest.h"),
        _header(f"targets/{target.vendor}/selftest.h"),
    ]
    folder.mkdir(parents=True, exist_ok=True)
    compile_into(folder, "\n".join(parts).encode("ascii"), target)
    return program


def run(program: Program, device: Device) -> Results:
    """What each check reported. The device is closed afterwards."""
    checks, threads = _CHECKS[program.target.vendor], program.target.blocks * program.threads
    reports = np.zeros((len(checks), _CHECK_WORDS, threads), np.uint32)
    try:
        (memory,) = device.ranks
        echoes, tokens = memory.share(np.zeros(threads, np.uint32))
        launch = Launch(
            streams=memory.put(_inputs(program.threads)),
            mail=memory.zeros(8 * threads),
            logits=memory.zeros(reports.nbytes),
            tokens=tokens,
            stop=memory.share(np.array([0x5EED0000], np.uint32))[1],
        )
        device.launch([launch])
        device.join()
        memory.read(launch.logits, reports)
        return dict(zip(checks, reports, strict=True)) | {"system_scope": echoes.copy()}
    finally:
        device.close()


def disagreements(found: Results, expected: Results) -> list[str]:
    def agree(name: str) -> bool:
        if name in _INEXACT:
            return np.allclose(found[name].view(np.float32), expected[name].view(np.float32), _TOLERANCE, _TOLERANCE)
        return np.array_equal(found[name], expected[name])

    return [name for name in expected if not agree(name)]


def _header(name: str) -> str:
    return (DATA / name).read_text(encoding="utf-8")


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
