"""Which NVRTC builds a kernel, the driver that it asks for, and that no signal leaves a compiler behind."""

import os
import signal
import subprocess
import sys
import time
import tomllib
from dataclasses import replace
from pathlib import Path

import pytest

from kogc import KogcError
from kogc.runtime.card import Card
from kogc.target import load_target
from kogc.toolchain import nvidia, toolchain_for
from tests.support.inputs import add_tokenizer, copy_case, write
from tests.support.paths import CASES, ROOT

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="NVRTC and /proc are Linux's")
OLD, NEW = "nvidia-cuda-nvrtc-cu12", "nvidia-cuda-nvrtc"
H100 = Card("nvidia", 0, "H100", "sm_90", 132, 232448, 80 << 30, True, "CUDA 12.4", frozenset())


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Leaves only the given NVRTC wheels on the path."""

    def install(wheels):
        for name, version in wheels.items():
            write(tmp_path / nvidia._WHEELS[name], "")
            metadata = f"Name: {name}\nVersion: {version}\n"
            write(tmp_path / f"{name.replace('-', '_')}-{version}.dist-info" / "METADATA", metadata)
        with monkeypatch.context() as patch:
            patch.setattr(sys, "path", [str(tmp_path)])
            patch.setitem(sys.modules, "cuda.pathfinder", None)
            found = nvidia._installed.__wrapped__()
        monkeypatch.setattr(nvidia, "_installed", lambda: found)

    return install


def test_a_plain_install_has_the_nvrtc_that_cuda_12_drivers_need():
    dependencies = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    assert [each.partition(">")[0] for each in dependencies if "nvrtc" in each] == [OLD]


@pytest.mark.parametrize(
    ("wheels", "h100", "b200"),
    [
        ({OLD: "12.9.86"}, "CUDA 12.0", "CUDA 12.8"),
        ({OLD: "12.9.86", NEW: "13.0.88"}, "CUDA 12.0", "CUDA 12.8"),
        ({OLD: "12.6.77", NEW: "13.0.88"}, "CUDA 12.0", "CUDA 13.0"),
        ({NEW: "13.5.79"}, "CUDA 13.0", "CUDA 13.0"),
    ],
)
def test_the_oldest_nvrtc_that_knows_the_chip_builds_for_it(install, wheels, h100, b200):
    install(wheels)
    assert [nvidia.needs(load_target(name))["driver"] for name in ("h100", "b200")] == [h100, b200]
    objection = H100.objection(target := load_target("h100"), nvidia.needs(target))
    assert objection is None if OLD in wheels else f"is for CUDA 12.4; `pip install {OLD}` and compile" in objection


@pytest.mark.parametrize(
    ("wheels", "cause"),
    [({}, f"need NVRTC: `pip install {OLD}`"), ({OLD: "12.4.127"}, f"12.8 or later, .* 12.4; `pip install -U {OLD}`")],
)
def test_a_missing_or_old_nvrtc_is_named(install, wheels, cause):
    install(wheels)
    with pytest.raises(KogcError, match=cause):
        nvidia.needs(load_target("b200"))


def test_nvrtc_reports_its_errors(tmp_path):
    write(tmp_path / nvidia.SOURCE, "int x = nothing;")
    with pytest.raises(KogcError, match=r'NVRTC could not build the kernel:\n  kernel.cu\(1\): error: .*"nothing"'):
        nvidia.build(tmp_path, load_target("h100"))


def test_gfx950_needs_hip_7():
    card = replace(H100, vendor="amd", arch="gfx950", units=256, driver="HIP 6.4")
    needs = toolchain_for(target := load_target("mi355x")).needs(target)
    assert card.objection(target, needs).endswith("this one is for HIP 6.4; update to ROCm 7.0.2 or later")
    assert replace(card, driver="HIP 7.0").objection(target, needs) is None


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] not in "ZX"
    except OSError:
        return False


def started(tmp_path, *arguments, before=""):
    script = f"import signal\nsignal.signal(signal.SIGHUP, signal.SIG_DFL)\n{before}\nfrom kogc.cli import main\nmain()"
    environment = os.environ | {"KOGC_CACHE_DIR": str(tmp_path / "cache"), "CXX": f"sh {tmp_path / 'cxx'}"}
    command = [sys.executable, "-c", script, *map(str, arguments)]
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


@pytest.mark.parametrize(
    ("arguments", "number", "status"),
    [
        (["run", "--raw", "--prompt", "a"], signal.SIGTERM, 143),
        (["serve", "--port", 0], signal.SIGTERM, 0),
        (["check"], signal.SIGHUP, 129),
        (["check"], signal.SIGKILL, -signal.SIGKILL),
    ],
    ids=["run", "serve", "hangup", "kill"],
)
def test_a_signal_in_mid_compile_leaves_no_compiler_and_no_entry(tmp_path, arguments, number, status):
    add_tokenizer(model := copy_case("llama", tmp_path))
    os.mkfifo(tmp_path / "pid")
    write(tmp_path / "cxx", f"touch kernel.so; sleep 600 & echo $! > {tmp_path / 'pid'}; wait")  # as g++ starts cc1plus
    with started(tmp_path, *arguments, model, "--target", "cpu") as process:
        pid = int((tmp_path / "pid").read_text())
        process.send_signal(number)
        errors = process.communicate(timeout=120)[1]
    assert (process.returncode, "Traceback" in errors) == (status, False)
    assert any(time.sleep(0.01) or not is_running(pid) for _ in range(6000))
    left = [path for path in (tmp_path / "cache").rglob("*") if path.is_file() and path.suffix != ".lock"]
    left = [path for path in left if not (path.parent / "tokenizer").exists()]  # whole, from before the compile
    assert all(".building" in str(path) for path in left) if number == signal.SIGKILL else not left


def test_sigterm_ends_a_command_whose_handler_cannot_raise(tmp_path):
    before = (
        "import time, kogc.compiler.model, kogc.cli.signals\nkogc.cli.signals.GRACE_SECONDS = 0.1\n"
        "class Deaf:\n    def __del__(self): signal.raise_signal(signal.SIGTERM)\n"
        "def resolve(*arguments, **options): Deaf(); time.sleep(600)\nkogc.compiler.model.resolve = resolve"
    )
    with started(tmp_path, "run", CASES / "llama", "--prompt", "a", before=before) as process:
        assert process.wait(120) == 143
