"""Logits against transformers', for the project's own cases and for any folder given with --checkpoints."""

import shutil
import sys

import numpy as np
import pytest
from support import CASES, TOLERANCES, assert_close, changed_target, checkpoint_folders, emulated, golden

import kogc


def pytest_generate_tests(metafunc):
    folders = checkpoint_folders(metafunc.config)
    if "tp" in metafunc.fixturenames:
        metafunc.parametrize(("folder", "target", "tp", "blocks"), grids(folders))
    elif "folder" in metafunc.fixturenames:
        metafunc.parametrize("folder", folders.values(), ids=folders)


def grids(folders):
    """By default each checkpoint runs once on the CPU and each case on one GPU, with GPUs and grids in rotation.
    --full runs each on both GPUs, and all grids on the folders of --checkpoints, or on the cases if there are none."""
    cases, has_extras = [], any(name.startswith("extra") for name in folders)
    for i, (name, folder) in enumerate(folders.items()):
        extra, routed = name.startswith("extra"), "expert" in (folder / "config.json").read_text()
        shared = [(2, 2), (4, 2)] + [(8, 2)] * (not routed)
        options = {
            "cpu": [(1, 1), (1, 2), (1, 3), (1, 7), *shared],
            "h200": [(1, 4), *shared],
            "mi300x": [(1, 3), *shared],
        }
        options |= {} if routed else {"h100": [(1, 4)]}
        for j, (target, choices) in enumerate(options.items()):
            for grid in choices:
                usual = grid == choices[(i + j) % len(choices)] and target != "h100" and (target == "cpu" or not extra)
                default = usual and target in ("cpu", ("h200", "mi300x")[i % 2])
                marks = [emulated] * (target != "cpu") + [pytest.mark.full] * (not default)
                if usual or extra == has_extras:
                    cases.append(
                        pytest.param(folder, target, *grid, marks=marks, id=f"{name}-{target}-{grid[0]}x{grid[1]}")
                    )
    return cases


def test_reference(folder):
    tokens, expected = golden(folder)
    with kogc.load(folder, target="reference") as engine:
        assert_close(engine.logits(tokens), expected, TOLERANCES["reference"])


def test_kernels(folder, target, tp, blocks, request):
    tokens, expected = golden(folder)
    on_cpu = target == "cpu"
    # Emulating is slow. With one rank, 66 tokens pass a chunk of the cache.
    count = len(tokens) if on_cpu or request.config.getoption("--full") else {"h200": 66, "mi300x": 24}[target] // tp
    with kogc.load(folder, target=target, tp=tp, blocks=blocks, emulate=not on_cpu) as engine:
        found = engine.logits(tokens[:count])
        assert_close(found, expected[:count], TOLERANCES["cpu" if on_cpu else "gpu"])
        # Wide steps must leave the same caches.
        last = (count if on_cpu or request.config.getoption("--full") else min(count, 12)) - 1
        assert np.array_equal(engine.logits(tokens[: last + 1], last)[0], found[last])
        length = len(tokens) - 3 if on_cpu else 3
        assert next(engine.generate(tokens[:length])) == found[length - 1].argmax()
        again = count if on_cpu else min(count, 5)
        assert np.array_equal(engine.logits(tokens[:again]), found[:again])


@pytest.mark.parametrize(
    "case",
    [
        "gpt_oss",
        "qwen2",
        pytest.param("kimi", marks=pytest.mark.full),
        pytest.param("qwen3_moe", marks=pytest.mark.full),
    ],
)
def test_portable_path_in_small_panels(case, tmp_path):
    tokens, expected = golden(CASES / case)
    target = changed_target(tmp_path, "cpu", arch="portable", panel_columns=32, attention_queries=2, poll_words=8)
    with kogc.load(CASES / case, target=target, blocks=3) as engine:
        assert_close(engine.logits(tokens), expected, TOLERANCES["cpu"])


def test_with_no_system_compiler(tmp_path, monkeypatch):
    monkeypatch.setenv("KOGC_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CXX", raising=False)
    assert shutil.which("c++") is None
    tokens, expected = golden(CASES / "qwen2")
    with kogc.load(CASES / "qwen2", blocks=2) as engine:
        assert_close(engine.logits(tokens), expected, TOLERANCES["cpu"])
    assert "torch" not in sys.modules


def test_angles_stay_accurate_far_along(tmp_path):
    (spec := tmp_path / "angles.yaml").write_text(
        "config: {rope_theta: 500000}\n"
        "params: {vocab: 64}\n"
        "decode: logits = rope(1 + index(vocab) * 0, vocab, at=pos * 1000 + 100001)\n"
    )
    angles = (np.arange(20) * 1000 + 100001)[:, None] * 500000.0 ** (-np.arange(32) / 32)
    expected = np.hstack([np.cos(angles) - np.sin(angles), np.cos(angles) + np.sin(angles)])
    with kogc.load(spec, checkpoint="random", blocks=2) as engine:
        np.testing.assert_allclose(engine.logits([0] * 20), expected, atol=2e-6)
