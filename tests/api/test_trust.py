"""A folder may come from anyone. Its host code runs only with --prebuilt, and its text never becomes code."""

import json
import shutil
from dataclasses import replace

import pytest

import kogc
from kogc.abi.manifest import Manifest
from kogc.api.loader import Options, open_engine
from kogc.base.cache import digest
from kogc.base.document import Source
from kogc.compiler.model import resolve
from kogc.compiler.pipeline import generate
from kogc.target import hardware_of, load_target
from kogc.toolchain import compile_into, toolchain_for
from tests.support.accuracy import TOLERANCES, assert_close, golden
from tests.support.engines import emulated
from tests.support.inputs import cli, cli_refusal
from tests.support.paths import CASES
from tests.support.stored_folders import rewrite_manifest, unpack

LLAMA = CASES / "llama"
MARKING = """
extern "C" int creat(const char*, unsigned);
__attribute__((constructor)) static void mark() { creat(%s, 0600); }
"""


def checkpoint_with_kernel(tmp_path, target="cpu", added=""):
    """A checkpoint that is also a `compile` folder, whose hashes all agree."""
    folder, chip = shutil.copytree(LLAMA, tmp_path / "download"), load_target(target, 2)
    source, described = generate(resolve(LLAMA), chip, {})
    (folder / described.source).write_bytes(source := source + added.encode())
    if target == "cpu":
        compile_into(folder, source, chip)
        described = replace(described, needs=toolchain_for(chip).needs(chip))
    files = {path.name: digest(path) for path in folder.glob("kernel.*")}
    (folder / "manifest.json").write_text(replace(described, files=files).text())
    return folder


def assert_golden(folder, **options):
    tokens, expected = (each[:4] for each in golden(LLAMA))
    with kogc.load(folder, **options) as engine:
        assert_close(engine.logits(tokens), expected, TOLERANCES["gpu" if options.get("emulate") else "cpu"])


@pytest.mark.parametrize("target", ["cpu", pytest.param("h100", marks=emulated)])
def test_host_code_runs_only_when_the_user_trusts_it(target, tmp_path):
    marker = tmp_path / "marker"
    folder = checkpoint_with_kernel(tmp_path, target, MARKING % json.dumps(str(marker)))
    assert_golden(folder, emulate=target != "cpu")
    assert not marker.exists()
    assert_golden(folder, emulate=target != "cpu", prebuilt=True)
    assert marker.exists()


def test_with_no_compiler_the_error_names_the_option_that_needs_none(tmp_path, monkeypatch):
    folder = checkpoint_with_kernel(tmp_path)
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert "--prebuilt runs its own kernel" in cli_refusal("check", folder)
    assert cli("check", folder, "--prebuilt", "--tokens", 4).exit_code == 0
    assert "--prebuilt compiles nothing" in cli("bench", folder, "--prebuilt", "--tokens", 2, "--runs", 1).stderr


def test_prebuilt_refuses_what_it_would_have_to_compile(tmp_path):
    assert "this model is none" in cli_refusal("check", LLAMA, "--prebuilt")
    old = unpack("llama-cpu", tmp_path)
    assert f"kogc compile {old} -o NEW" in cli_refusal("check", old, "--checkpoint", LLAMA, "--prebuilt")
    for options, cause in [({"prebuilt": "false"}, "True or False"), ({"target": "reference"}, "reference has none")]:
        with pytest.raises(kogc.KogcError, match=cause):
            kogc.load(old, LLAMA, **{"prebuilt": True} | options)


@pytest.mark.parametrize(
    "change",
    [
        {"formats": {"model.norm.weight": "float*)0; /*"}},
        {"binary": "../kernel.so"},
        {"files": {"/kernel.so": "0"}},
        {"tp": True},
        {"shipped": 9},
        {"spec": (Source("long.yaml", "#" * 70_000),), "shipped": 0},
    ],
    ids=lambda change: next(iter(change)),
)
def test_a_recipe_is_held_to_its_form(change, tmp_path):
    rewrite_manifest(folder := checkpoint_with_kernel(tmp_path), **change)
    assert "the manifest is damaged" in cli_refusal("check", folder)


def test_a_target_is_taken_from_the_checked_hardware(tmp_path):
    folder, chip = checkpoint_with_kernel(tmp_path), load_target("cpu", 2)
    rewrite_manifest(folder, target=replace(chip, name="cpu\n#error", vendor="nvidia"))
    assert_golden(folder)
    rewrite_manifest(folder, hardware=hardware_of(chip) | {"name": "cpu\n#error"})
    assert "must be a short word" in cli_refusal("check", folder)


def test_a_folder_does_not_tune_the_kernel_that_is_generated_for_this_processor(tmp_path):
    folder, chip = checkpoint_with_kernel(tmp_path), load_target("cpu", 2)
    rewrite_manifest(folder, hardware=hardware_of(chip) | {"poll_words": 2, "panel_columns": 1, "step_tokens": 1})
    engine, built = open_engine(resolve(folder), Options())
    engine.close()
    assert built.target == replace(chip, step_tokens=1)


def test_no_text_of_a_spec_leaves_its_comment(tmp_path):
    folder, ends = checkpoint_with_kernel(tmp_path), ["\n", "\r", "\f", "\u2028", "\\\n"]
    line = "return down @ (silu(gate @ asm) * (up @ asm))  # */ INJECTED ??/ \\"
    text = f"define: |\n  def mlp(asm):\n    {line}\n"
    own = Source("INJECTED" + "#".join(ends), text)
    rewrite_manifest(folder, spec=(*Manifest.read(folder).spec, own))
    lines = generate(resolve(folder), load_target("cpu", 2), {})[0].decode().splitlines()
    quoted = [line.strip() for line in lines if "INJECTED" in line]
    assert quoted
    assert all(line.startswith("//") and line.isprintable() and "\\" not in line for line in quoted)
    assert_golden(folder)
