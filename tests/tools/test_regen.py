import json
import os
import shutil
import subprocess
import sys

import pytest
from click.testing import CliRunner
from huggingface_hub import constants

from kogc.cli import main
from tests.support.inputs import cli, write
from tests.support.paths import CASES
from tests.support.stored_folders import unpack

KERNELS = """
kernels:
  small-amd: {model: small.yaml, target: mi300x, context: 512}
  small-cpu: {model: small.yaml, target: cpu, blocks: 3}
"""


def regen(folder, *options):
    return CliRunner().invoke(main, ["regen", str(folder), *options])


def files(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.glob("*/*")}


def project(folder):
    folder.mkdir()
    (folder / "small.yaml").write_text("extends: qwen3-8b\nparams: {layers: 2}\n")
    (folder / "kernels.yaml").write_text(KERNELS)
    return folder


def test_the_output_is_the_same_in_any_process_and_place(tmp_path):
    for seed in "12":
        command = [sys.executable, "-m", "kogc", "regen", project(tmp_path / seed)]
        subprocess.run(command, env={**os.environ, "PYTHONHASHSEED": seed}, check=True)
    assert files(tmp_path / "1") == files(tmp_path / "2")
    assert {name.partition("/")[2] for name in files(tmp_path / "1")} == {"kernel.hip", "kernel.cpp", "manifest.json"}


def test_check_shows_a_diff_and_writes_nothing(tmp_path):
    folder = project(tmp_path / "generated")
    assert (regen(folder, "--check").exit_code, files(folder)) == (1, {})
    assert regen(folder).exit_code == regen(folder, "--check").exit_code == 0
    before = files(folder)
    (folder / "small.yaml").write_text("extends: qwen3-8b\nparams: {layers: 2, eps: 0.25}\n")
    result = regen(folder, "--check")
    assert (result.exit_code, files(folder)) == (1, before)
    assert any(line.startswith("+") and "0.25f" in line for line in result.stdout.splitlines())


def tiny_project(folder, *names, model=CASES / "llama"):
    entries = {name: {"model": str(model), "target": "cpu", "blocks": 2} for name in names}
    return write(folder / "kernels.yaml", json.dumps({"kernels": entries})).parent


def test_check_names_what_belongs_to_no_entry(tmp_path):
    assert regen(tiny_project(tmp_path, "kept", "dropped")).exit_code == 0
    unpack("llama-cpu", tmp_path)  # neither a `compile` folder nor a checkpoint is regen's
    write(tmp_path / "weights" / "manifest.json", "{}")
    assert regen(tmp_path, "--check").exit_code == 0

    stray = write(tmp_path / "kept" / "kernel.cu", "// for another vendor")
    before = files(tiny_project(tmp_path, "kept"))
    for options, status in ((["--check"], 1), ([], 0)):
        result = regen(tmp_path, *options)
        assert (result.exit_code, files(tmp_path)) == (status, before)
        assert all(f"{path} belongs to no entry" in result.stderr for path in (tmp_path / "dropped", stray))
    shutil.rmtree(tmp_path / "dropped")
    stray.unlink()
    assert regen(tmp_path, "--check").exit_code == 0


def test_the_output_does_not_depend_on_the_hubs_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    folder = tiny_project(tmp_path / "generated", "tiny", model="owner/tiny")
    for commit, options in (("a" * 40, []), ("b" * 40, ["--check"])):
        shutil.copytree(CASES / "llama", tmp_path / "hub" / "models--owner--tiny" / "snapshots" / commit)
        write(tmp_path / "hub" / "models--owner--tiny" / "refs" / "main", commit)
        assert regen(folder, *options).exit_code == 0


def test_building_an_entry_never_swaps_its_source_unsaid(tmp_path):
    assert regen(tiny_project(tmp_path, "mine")).exit_code == 0
    source, command = tmp_path / "mine" / "kernel.cpp", ["compile", tmp_path / "mine", "-o", tmp_path / "out"]
    result = cli(*command)
    assert (result.exit_code, result.stderr) == (0, "")
    assert (tmp_path / "out" / "kernel.cpp").read_bytes() == source.read_bytes()
    source.write_bytes(source.read_bytes() + b"// as an older kogc wrote it\n")
    for options in ([], ["--json"]):
        result = cli(*command, *options)
        assert result.exit_code == 0
        assert f"differs from {source}" in result.stderr
        assert f"kogc regen {tmp_path}" in result.stderr


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        ("../up: {model: small.yaml, target: h100}", "kernels.yaml:2:3: a kernel's name"),
        ("a: {model: small.yaml, targte: h100}", "did you mean `target`"),
        ("a: {model: small.yaml}", "needs a `target`"),
        ("a: {model: small.yaml, target: cpu}", "needs `blocks`"),
    ],
)
def test_a_bad_list(tmp_path, entry, cause):
    (project(tmp_path / "p") / "kernels.yaml").write_text(f"kernels:\n  {entry}\n")
    result = regen(tmp_path / "p")
    assert result.exit_code == 1
    assert cause in result.stderr
