"""What kogc leaves on disk: the cache, `compile` folders, and the wheel."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
import zipfile

import ml_dtypes
import numpy as np
import pytest
from click.testing import CliRunner
from huggingface_hub import constants
from safetensors.numpy import load_file, save_file

import kogc
from kogc.cli import main
from kogc.compiler.kernels import compile_cached
from kogc.compiler.model import resolve
from kogc.compiler.pipeline import generate
from kogc.target import load_target
from tests.support.accuracy import TOLERANCES, assert_close, golden
from tests.support.engines import emulated
from tests.support.inputs import copy_case, edit_json, write
from tests.support.paths import CASES, ROOT
from tests.support.stored_folders import files_of, rewrite_manifest

MODEL = CASES / "llama"
KOGC = [sys.executable, "-m", "kogc"]
CHECK = ["check", MODEL, "--blocks", "2", "--golden", MODEL / "golden.npz"]


def compile_to(folder, *more, model=MODEL):
    return CliRunner().invoke(
        main, ["compile", str(model), "--target", "cpu", "--blocks", "2", "-o", str(folder), *more]
    )


@pytest.fixture
def built(tmp_path):
    assert compile_to(tmp_path / "built").exit_code == 0
    return tmp_path / "built"


def wrapped_compiler(folder, before):
    """An environment with an empty cache, and a compiler that first runs a shell command."""
    (script := folder / "cxx").write_text(f'#!/bin/sh\n{before}\nexec c++ "$@"\n')
    script.chmod(0o755)
    return {**os.environ, "CXX": str(script), "KOGC_CACHE_DIR": str(folder / "cache")}


needs_cxx = pytest.mark.skipif(not shutil.which("c++"), reason="wraps the system's compiler")


@needs_cxx
def test_processes_share_one_build_and_a_damaged_entry_is_rebuilt(tmp_path):
    environment = wrapped_compiler(tmp_path, f"echo built >> '{tmp_path}/log'")
    children = [subprocess.Popen([*KOGC, *CHECK], env=environment) for _ in range(3)]
    assert [child.wait() for child in children] == [0, 0, 0]
    assert (tmp_path / "log").read_text() == "built\n"
    for binary in tmp_path.glob("cache/**/kernel.so"):
        binary.write_bytes(binary.read_bytes()[:1000])
    assert subprocess.run([*KOGC, *CHECK], env=environment).returncode == 0
    assert (tmp_path / "log").read_text() == "built\n" * 2


@needs_cxx
def test_a_killed_compile_leaves_no_broken_entry(tmp_path):
    stall = f"if [ ! -e '{tmp_path}/stalled' ]; then echo half > kernel.so; touch '{tmp_path}/stalled'; sleep 600; fi"
    environment = wrapped_compiler(tmp_path, stall)
    child = subprocess.Popen([*KOGC, *CHECK], env=environment, start_new_session=True)
    while not (tmp_path / "stalled").exists() and child.poll() is None:
        time.sleep(0.05)
    os.killpg(child.pid, signal.SIGKILL)
    child.wait()
    assert not list(tmp_path.glob("cache/*/manifest.json"))
    assert subprocess.run([*KOGC, *CHECK], env=environment).returncode == 0
    assert not list(tmp_path.glob("cache/**/*.building*"))


def test_a_changed_config_is_not_served_from_the_cache(tmp_path):
    folder = shutil.copytree(MODEL, tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"rms_norm_eps": 0.5}))
    with kogc.load(folder, blocks=2) as changed, kogc.load(MODEL, blocks=2) as original:
        assert not np.allclose(changed.logits([1, 2]), original.logits([1, 2]), atol=0.01)


def test_a_folder_runs_with_no_compiler_and_nowhere_to_write(built, tmp_path):
    (tmp_path / "file").touch()  # nothing can be made beneath a file, even by root
    script = (
        "import sys; sys.modules.update(dict.fromkeys(['ziglang', 'lark', 'networkx', 'kogc.compiler.pipeline']))\n"
        "import kogc, numpy\n"
        "with kogc.load(sys.argv[1], sys.argv[2], prebuilt=True) as engine:\n"
        "    numpy.save(sys.argv[3], engine.logits(numpy.load(sys.argv[2] + '/golden.npz')['tokens']))"
    )
    environment = {"PATH": "", "HOME": str(tmp_path / "file" / "home"), "HF_HUB_OFFLINE": "1"}
    command = [sys.executable, "-c", script, built, MODEL, found := tmp_path / "found.npy"]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert_close(np.load(found), golden(MODEL)[1], TOLERANCES["cpu"])


def test_check_finds_a_stale_folder_and_writes_nothing(built):
    before = {path.name: path.read_bytes() for path in built.iterdir()}
    assert before.keys() == {"kernel.cpp", "kernel.so", "manifest.json"}
    assert str(ROOT).encode() not in b"".join(before.values())
    assert compile_to(built, "--check").exit_code == 0
    assert compile_to(built, "--check", model=CASES / "qwen2").exit_code == 1
    assert before == {path.name: path.read_bytes() for path in built.iterdir()}
    (built / "kernel.cpp").write_bytes(before["kernel.cpp"] + b"// edited\n")
    assert compile_to(built, "--check").exit_code == 1


def test_a_folder_compiled_anew_loads_its_new_kernel(built):
    for model in (MODEL, CASES / "qwen2", CASES / "qwen3"):
        assert compile_to(built, model=model).exit_code == 0
        with kogc.load(built, model, prebuilt=True) as engine:
            tokens, expected = golden(model)
            assert_close(engine.logits(tokens), expected, TOLERANCES["cpu"])


def test_other_formats_are_converted_only_without_loss(built, tmp_path):
    folder = shutil.copytree(MODEL, tmp_path / "wide")
    tensors = load_file(MODEL / "model.safetensors")
    assert {tensor.dtype for tensor in tensors.values()} == {np.dtype(ml_dtypes.bfloat16)}
    save_file(
        wide := {name: tensor.astype(np.float32) for name, tensor in tensors.items()}, folder / "model.safetensors"
    )
    with kogc.load(built, folder) as converted, kogc.load(built, MODEL) as original:
        assert np.array_equal(converted.logits([1, 2, 3]), original.logits([1, 2, 3]))
    wide["model.layers.1.mlp.up_proj.weight"][0, 0] = 1.0001
    save_file(wide, folder / "model.safetensors")
    with pytest.raises(kogc.KogcError, match=r"up_proj.* would lose precision as bf16"):
        kogc.load(built, folder)


def test_a_folder_refuses_a_checkpoint_with_other_maths(built, tmp_path):
    folder = shutil.copytree(MODEL, tmp_path / "other")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"use_cache": False}))
    kogc.load(built, folder).close()
    (folder / "config.json").write_text(json.dumps(config | {"rms_norm_eps": 0.5}))
    with pytest.raises(kogc.KogcError, match=r"compiled for another model.*rms_norm_eps"):
        kogc.load(built, folder)


def test_bare_weights_beside_a_folder_end_as_the_checkpoint_that_it_was_built_from(tmp_path):
    edit_json((model := copy_case("llama", tmp_path)) / "generation_config.json", eos_token_id=9)
    built = tmp_path / "built"
    assert compile_to(built, model=model).exit_code == 0
    assert compile_to(built, "--check", model=model).exit_code == 0
    shutil.copy(model / "model.safetensors", built)
    assert resolve(built).eos_tokens() == resolve(model).eos_tokens() == {2, 9}
    assert resolve(built, MODEL).eos_tokens() == resolve(MODEL).eos_tokens()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"format": 3}, "needs a later kogc"),
        ({"format": "2"}, "not a kogc manifest"),
        ({"files": {}}, "damaged"),
        ({"files": {"kernel.cpp": "0", "kernel.so": "0"}}, "not the file that manifest.json describes"),
    ],
)
def test_a_folder_that_cannot_run_says_why(built, change, cause):
    edit_json(built / "manifest.json", **change)
    with pytest.raises(kogc.KogcError, match=cause):
        kogc.load(built, MODEL, prebuilt=True)


def test_a_folder_for_another_machine_says_so(built):
    rewrite_manifest(built, needs={"platform": "linux-riscv64", "features": ""})
    with pytest.raises(kogc.KogcError, match="compiled for linux-riscv64"):
        kogc.load(built, MODEL, prebuilt=True)


def damaged(value):
    """Its last number, text or null is another."""
    if value and isinstance(value, dict | list):
        last = list(value)[-1] if isinstance(value, dict) else -1
        (value := value.copy())[last] = damaged(value[last])
        return value
    return value - 1 if isinstance(value, int | float) else f"{value}x"


def test_no_change_to_a_manifest_passes_unseen(built):
    whole = json.loads((path := built / "manifest.json").read_text())
    for key in whole.keys() - {"files"}:
        for changed in (whole | {key: damaged(whole[key])}, {name: whole[name] for name in whole.keys() - {key}}):
            path.write_text(json.dumps(changed))
            with pytest.raises(kogc.KogcError, match=r"manifest is damaged|not a kogc manifest"):
                kogc.load(built, MODEL)
    assert "will not be overwritten" in compile_to(built).stderr
    path.write_text(json.dumps(whole, indent=4, sort_keys=True))  # a formatter does no harm
    kogc.load(built, MODEL).close()


def test_a_cached_manifest_that_is_damaged_is_built_again():
    entry, _ = compile_cached(model := resolve(MODEL, context=77), load_target("cpu", 2), model.open_weights(), False)
    whole = (entry / "manifest.json").read_text()
    for key in ("tables", "files"):
        edit_json(entry / "manifest.json", **{key: damaged(json.loads(whole)[key])})
        assert compile_cached(model, load_target("cpu", 2), model.open_weights(), False)[1].text() == whole


@emulated
def test_the_emulator_refuses_a_source_that_is_not_the_manifests(tmp_path):
    source, described = generate(resolve(MODEL), load_target("h100", 2), {})
    (tmp_path / "manifest.json").write_text(described.text())
    (tmp_path / described.source).write_bytes(source + b"// edited")
    with pytest.raises(kogc.KogcError, match=r"kernel\.cu: missing, or not the file"):
        kogc.load(tmp_path, MODEL, emulate=True, prebuilt=True)


def publish(hub, commit, model):
    """Put `owner/tiny` in the hub's cache at a commit, which becomes the latest."""
    shutil.copytree(model, hub / "models--owner--tiny" / "snapshots" / commit)
    write(hub / "models--owner--tiny" / "refs" / "main", commit)


@pytest.mark.parametrize("by_spec", [False, True], ids=["hub id", "spec with a config"])
def test_a_folder_names_its_kogc_and_keeps_to_its_hub_revision(by_spec, tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(hub := tmp_path / "hub"))
    publish(hub, "a" * 40, MODEL)
    config = json.loads((MODEL / "config.json").read_text())
    spec = write(tmp_path / "tiny.yaml", json.dumps({"extends": "llama", "checkpoint": "owner/tiny", "config": config}))
    first, second = tmp_path / "first", tmp_path / "second"
    assert compile_to(first, model=spec if by_spec else "owner/tiny").exit_code == 0
    named = json.loads((first / "manifest.json").read_text())
    assert (named["kogc"], named["checkpoint"], named["revision"]) == (kogc.__version__, "owner/tiny", "a" * 40)

    publish(hub, "b" * 40, CASES / "qwen3")
    assert compile_to(second, model=first).exit_code == 0
    assert files_of(second) == files_of(first)
    with kogc.load(second) as engine:
        tokens, expected = golden(MODEL)
        assert_close(engine.logits(tokens), expected, TOLERANCES["cpu"])

    shutil.rmtree(hub)  # compiling needs nothing of the hub
    assert compile_to(first, "--check", model=spec if by_spec else second).exit_code == 0


@pytest.mark.parametrize("options", [{"blocks": 3}, {"context": 64}, {"target": "h100"}], ids=str)
def test_a_folder_refuses_options_that_it_was_not_built_for(built, options):
    with pytest.raises(kogc.KogcError, match="compile it again"):
        kogc.load(built, MODEL, **options)


def test_the_wheel_compiles_and_runs_outside_the_checkout(tmp_path):
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True)
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(site := tmp_path / "site")
    script = (
        f"import kogc.base.files as f; assert f.DATA.is_relative_to({str(site)!r})\nfrom kogc.cli import main; main()"
    )
    environment = {**os.environ, "PYTHONPATH": str(site), "KOGC_CACHE_DIR": str(tmp_path / "cache")}
    assert subprocess.run([sys.executable, "-c", script, *CHECK], cwd=tmp_path, env=environment).returncode == 0
