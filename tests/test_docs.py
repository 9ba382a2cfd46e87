"""The examples in docs/: every whole spec, and the porting guide from end to end on a tiny checkpoint."""

import re
import shlex
import string
import sys
from pathlib import Path

import pytest

from kogc.compiler.model import resolve
from kogc.spec.spec import load_spec, shipped_specs
from kogc.target import load_target
from kogc.tools.dump_ir import write_passes
from tests.support.inputs import REMOVED, add_tokenizer, cli, copy_case, letters_tokenizer, write
from tests.support.paths import ROOT
from tests.support.schema import faults

GUIDE = ROOT / "docs" / "porting.md"


def blocks(page):
    return re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def specs():
    for page in sorted((ROOT / "docs").glob("*.md")):
        for number, (language, text) in enumerate(blocks(page)):
            parent = re.search(r"^extends: (\S+)", text, re.MULTILINE)
            if language == "yaml" and ("\ndecode:" in text or (parent and parent[1] in shipped_specs())):
                yield pytest.param(text, id=f"{page.stem}-{number}")


@pytest.mark.parametrize("text", list(specs()))
def test_whole_specs(text, tmp_path):
    """One that extends another takes its sizes from a checkpoint or a published model, so it is only loaded."""
    assert faults(text) == []
    if len(load_spec(path := write(tmp_path / "example.yaml", text)).sources) == 2:
        result = cli("check", path, "--checkpoint", "random", "--blocks", 2)
        assert result.exit_code == 0, result.stderr


def outline(text):
    """What `init` writes, less the sizes and places in which the tiny checkpoint differs."""
    return re.sub(r"\d[\d.]*|(?<=schema=).*|(?<=checkpoint: ).*", "", text)


@pytest.mark.skipif(sys.platform != "linux", reason="compiles for a GPU")
def test_the_porting_guide(tmp_path, monkeypatch):
    # The published config has RoPE's older spelling.
    folder = copy_case("granite_moe", tmp_path, rope_parameters=REMOVED, rope_scaling=None, rope_theta=10000.0)
    add_tokenizer(folder, letters_tokenizer(["▁", ".", *string.ascii_letters]))
    monkeypatch.chdir(tmp_path)
    started, final = (text for language, text in blocks(GUIDE) if language == "yaml")
    assert final == shipped_specs()["granite-moe"].read_text().partition("defaults:")[0]

    lines = [line for language, text in blocks(GUIDE) if language == "sh" for line in text.splitlines()]
    commands = [[str(folder) if word == "$MODEL" else word for word in shlex.split(line)] for line in lines[1:]]
    printed = {}
    for program, command, *arguments in commands:
        assert program == "kogc"
        if "--against" in arguments:  # needs PyTorch
            continue
        result = cli(
            command, *arguments, *{"check": ["--blocks", 2], "run": ["--blocks", 2, "--max-tokens", 8]}.get(command, [])
        )
        assert result.exit_code == 0, result.stderr
        printed[command] = result.stdout
        if command == "init":
            assert outline(Path("granite.yaml").read_text()) == outline(started)
            Path("granite.yaml").write_text(final)
    assert list(printed) == ["init", "check", "run", "compile"]
    assert printed["compile"] in GUIDE.read_text()


def test_the_walkthrough_shows_what_the_compiler_writes(tmp_path):
    """But for the numbers of values and of lines, which any edit to a spec moves."""
    write_passes(resolve("llama-3.2-1b", weights=False), load_target("h100"), {}, tmp_path)
    files = *tmp_path.iterdir(), shipped_specs()["llama"], ROOT / "ir" / "library.yaml"
    written = re.sub(r"[%:]\d+", "", "".join(file.read_text() for file in files))
    shown = [text for language, text in blocks(ROOT / "docs" / "walkthrough.md") if language != "sh"]
    lines = [re.sub(r"[%:]\d+", "", line).strip().removesuffix("...") for line in "".join(shown).splitlines()]
    assert len(lines) > 40
    assert [line for line in lines if line not in written] == []


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.stem)
def test_links_and_paths_lead_somewhere(page):
    text = re.sub(r"(?s)```.*?```", "", page.read_text())
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / file if file else page
        assert target.exists(), file
        headings = re.findall(r"^#+ (.+)", target.read_text(), re.MULTILINE) if anchor else ()
        assert not anchor or anchor in [re.sub(r"[^\w-]", "", each.lower().replace(" ", "-")) for each in headings]
    paths = re.findall(r"`((?:kogc|templates|targets|tests|benchmarks|ir)/[a-z0-9_./-]+)`", text)
    assert [path for path in paths if not (ROOT / path).exists()] == []
