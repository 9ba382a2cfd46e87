"""Nothing of the user's is lost to a file that kogc writes."""

import errno
import json
import os
import shutil
from pathlib import Path

import pytest

import kogc
from kogc.base.output import write_files
from tests.support.inputs import cli, cli_refusal, write
from tests.support.paths import CASES

LLAMA, CPU = CASES / "llama", ("--target", "cpu", "--blocks", 2)
GPU = ("--target", "h100", "--blocks", 2)


def snapshot(folder):
    return {
        path: path.readlink() if path.is_symlink() else path.is_file() and path.read_bytes()
        for path in folder.rglob("*")
    }


def refused(folder, *command):
    before, message = snapshot(folder), cli_refusal(*command)
    assert snapshot(folder) == before
    assert "will not be overwritten" in message
    return message


@pytest.fixture(params=["compile", "regen"])
def command(request, tmp_path):
    """One that writes a kernel into tmp_path / "out"."""
    entry = {"model": str(LLAMA), "target": "cpu", "blocks": 2}
    write(tmp_path / "kernels.yaml", json.dumps({"kernels": {"out": entry}}))
    return ("regen", tmp_path) if request.param == "regen" else ("compile", LLAMA, *CPU, "-o", tmp_path / "out")


@pytest.mark.parametrize("names", [["manifest.json"], ["kernel.cpp"], ["manifest.json", "kernel.cpp"]])
def test_a_users_own_files_are_kept(tmp_path, command, names):
    for name in names:
        write(tmp_path / "out" / name, '{"format": 1}')
    assert names[0] in refused(tmp_path, *command)


@pytest.mark.parametrize(("name", "cause"), [("kernel.cpp", "has been edited"), ("manifest.json", "damaged")])
def test_an_edit_is_kept_until_it_is_moved_away(tmp_path, command, name, cause):
    assert cli(*command).exit_code == 0
    file = tmp_path / "out" / name
    file.write_text(file.read_text().replace("256", "255"))
    assert cause in refused(tmp_path, *command)
    shutil.rmtree(tmp_path / "out")
    assert cli(*command).exit_code == 0


def test_gits_line_ends_are_no_edit(tmp_path, command):
    assert cli(*command).exit_code == 0
    for file in (tmp_path / "out" / "kernel.cpp", tmp_path / "out" / "manifest.json"):
        file.write_bytes(file.read_bytes().replace(b"\n", b"\r\n"))
    assert cli(*command, "--check").exit_code == 0
    assert cli("compile", LLAMA, *CPU, "--context", 9, "-o", tmp_path / "out").exit_code == 0


@pytest.mark.parametrize("edited", [False, True])
def test_another_vendors_source_goes_only_if_it_is_as_written(tmp_path, edited):
    for target in ("h100", "cpu"):
        entry = {"model": str(LLAMA), "target": target, "blocks": 2}
        assert (
            cli("regen", write(tmp_path / "kernels.yaml", json.dumps({"kernels": {"out": entry}})).parent).exit_code
            == 0
        )
        if edited and target == "h100":
            write(tmp_path / "out" / "kernel.cu", "// mine")
    assert (tmp_path / "out" / "kernel.cu").exists() == edited


@pytest.mark.parametrize("dangling", [False, True])
@pytest.mark.parametrize("name", ["manifest.json", "kernel.cpp"])
def test_a_link_among_a_kernels_files(tmp_path, command, name, dangling):
    assert cli(*command).exit_code == 0
    link = tmp_path / "out" / name
    link.rename(elsewhere := tmp_path / "elsewhere")
    link.symlink_to(tmp_path / "nowhere" if dangling else elsewhere)
    refused(tmp_path, "compile", LLAMA, *CPU, "--context", 9, "-o", tmp_path / "out")


def test_a_link_in_place_of_a_folder_that_kogc_names(tmp_path, command, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("build").mkdir(), Path("private").mkdir()
    for link in ("out", "build/llama-cpu"):
        Path(link).symlink_to(tmp_path / "private")
    assert "symbolic link" in refused(tmp_path, *(command if "regen" in command else command[:-2]))


@pytest.mark.parametrize("start", [("explain", *GPU, "--html"), ("bench", *CPU, "--trace")])
def test_a_page_or_a_trace_replaces_no_input_and_follows_no_link(tmp_path, start):
    weights = shutil.copytree(LLAMA, tmp_path / "weights")
    base = write(tmp_path / "base.yaml", "extends: llama\n")
    spec = write(tmp_path / "spec.yaml", "extends: base.yaml\n")
    chip = write(tmp_path / "chip.yaml", f"extends: {start[2]}\n")
    os.link(spec, twin := tmp_path / "twin")
    (link := tmp_path / "link").symlink_to(write(tmp_path / "notes", "mine"))
    for path in (
        spec,
        base,
        chip,
        twin,
        link,
        weights / "config.json",
        weights / ".." / "weights" / "model.safetensors",
    ):
        refused(tmp_path, *start, path, spec, "--checkpoint", weights, "--target", chip)


def test_a_page_in_the_checkpoints_folder_is_replaced_and_keeps_its_mode(tmp_path):
    page = shutil.copytree(LLAMA, tmp_path / "weights") / "page.html"
    assert cli("explain", page.parent, *GPU, "--html", page).exit_code == 0
    page.chmod(0o640)
    assert cli("explain", page.parent, *CPU[2:], "--target", "mi300x", "--html", page).exit_code == 0
    assert ("on mi300x" in page.read_text(), page.stat().st_mode & 0o777) == (True, 0o640)


def test_a_full_disk_leaves_what_was_there(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    page = write(tmp_path / "page.html", "earlier")
    monkeypatch.setattr(os, "fsync", full)
    for command in (("explain", LLAMA, *GPU, "--html", page), ("init", LLAMA, "-o", tmp_path / "spec.yaml")):
        assert "No space left" in cli_refusal(*command)
    assert snapshot(tmp_path) == {page: b"earlier"}


@pytest.mark.parametrize("error", [KeyboardInterrupt(), OSError(errno.EIO, "Input/output error")])
@pytest.mark.parametrize("step", range(6))
def test_a_folder_comes_back_after_a_failure_at_any_rename(tmp_path, monkeypatch, step, error):
    for name in ("first", "second", "dropped"):
        write(tmp_path / name, f"old {name}")
    before, count = snapshot(tmp_path), iter(range(100))

    def failing(real):
        def rename(source, destination):
            real(source, destination)
            if next(count) == step:
                raise error

        return rename

    for name in ("rename", "replace"):
        monkeypatch.setattr(os, name, failing(getattr(os, name)))
    with pytest.raises((KeyboardInterrupt, kogc.KogcError)):
        write_files({tmp_path / name: b"new" for name in ("first", "second", "third")}, [tmp_path / "dropped"])
    assert snapshot(tmp_path) == before


def test_a_link_in_place_of_the_build_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("private").mkdir(), Path("build").symlink_to("private")
    assert "symbolic link" in refused(tmp_path, "compile", LLAMA, *CPU)
