"""What makes the cache build a binary again, and what does not."""

import errno
import fcntl
import shutil
import subprocess
import sys
from dataclasses import replace

import pytest

from kogc.base import cache
from kogc.base.files import DATA
from kogc.compiler.kernels import compile_cached
from kogc.compiler.model import resolve
from kogc.emulator.machine import Emulator
from kogc.target import load_target
from kogc.toolchain import compiled, cpu, toolchain_for
from tests.support.engines import emulated
from tests.support.paths import CASES


@pytest.fixture
def builds(tmp_path, monkeypatch):
    """An empty cache, and toolchains that only note each source that they are given."""
    monkeypatch.setenv("KOGC_CACHE_DIR", str(tmp_path / "cache"))
    sources = []
    for name in ("cpu", "h100", "mi300x"):
        toolchain = toolchain_for(load_target(name))

        def build(folder, target, toolchain=toolchain):
            sources.append((folder / toolchain.SOURCE).read_bytes())
            (folder / toolchain.BINARY).write_bytes(sources[-1])

        monkeypatch.setattr(toolchain, "build", build)
    return sources


@pytest.mark.parametrize("target", ["cpu", "h100", "mi300x"])
def test_an_edit_that_leaves_the_source_alone_builds_nothing(builds, monkeypatch, target):
    model, chip = resolve(CASES / "llama"), load_target(target, 2)
    before, manifest = compile_cached(model, chip, None)
    monkeypatch.setattr("kogc.compiler.kernels._compiler_digest", lambda: "edited")
    after, same = compile_cached(model, chip, None)
    assert (before != after, same, len(builds)) == (True, manifest, 1)
    assert (after / manifest.binary).read_bytes() == builds[0]


@pytest.mark.parametrize(("target", "arch"), [("h100", "sm_100a"), ("mi300x", "gfx950")])
def test_the_key_is_the_source_and_the_flags(builds, target, arch):
    chip = load_target(target)
    for source, changes in [(b"a", {}), (b"a", {"blocks": 1}), (b"b", {}), (b"a", {"arch": arch}), (b"b", {})]:
        compiled(source, replace(chip, **changes))
    assert builds == [b"a", b"b", b"a"]


def test_a_new_compiler_under_the_old_name_builds_again(builds, tmp_path, monkeypatch):
    model, chip, compiler = resolve(CASES / "llama"), load_target("cpu", 2), tmp_path / "cxx"
    monkeypatch.setenv("CXX", str(compiler))
    for version, count in [("1.0", 1), (None, 1), ("10.0", 2)]:
        if version:
            compiler.write_text(version)
            compiler.chmod(0o755)
        compile_cached(model, chip, None)
        assert len(builds) == count


def test_a_damaged_binary_is_built_again(builds):
    compiled(b"a", load_target("cpu"))[cpu.BINARY].write_bytes(b"")
    assert compiled(b"a", load_target("cpu"))[cpu.BINARY].read_bytes() == b"a"


@emulated
def test_the_emulator_builds_again_only_what_a_header_changes(tmp_path, monkeypatch):
    monkeypatch.setattr("kogc.emulator.machine._MACHINE", tmp_path / "emulator")
    shutil.copytree(DATA / "targets", tmp_path, dirs_exist_ok=True)
    (source := tmp_path / "kernel.cu").write_text("KOG_KERNEL(32) void kog_decode() {}\n")
    Emulator(source, "nvidia")
    monkeypatch.setattr("kogc.compiler.kernels._compiler_digest", lambda: "edited")
    monkeypatch.setattr(subprocess, "run", lambda command, **_: sys.exit(command[-1]))
    Emulator(source, "nvidia")
    for header in ("state.h", "../cpu/base.h"):
        with (tmp_path / "emulator" / header).open("a") as file:
            file.write("// edited\n")
        with pytest.raises(SystemExit):
            Emulator(source, "nvidia")
        shutil.copy(DATA / "targets" / "emulator" / header, tmp_path / "emulator" / header)


def test_with_no_locks_two_builds_of_one_entry_both_end(tmp_path, monkeypatch):
    def no_locks(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    def build(folder, text):
        if text == "slow":
            cache.cached_binaries("key", lambda other: build(other, "quick"))
        (folder / "file").write_text(text)

    monkeypatch.setenv("KOGC_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(fcntl, "flock", no_locks)
    assert cache.cached_binaries("key", lambda folder: build(folder, "slow"))["file"].read_text() == "quick"
    assert not list(tmp_path.rglob("*.building*"))
