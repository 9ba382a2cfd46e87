"""`kogc run` gives the whole answer, as the server reads it, and nothing for a terminal to obey."""

import contextlib
import io
import json

import pytest

from kogc.answers.pieces import Content, Reasoning
from kogc.cli.display import Display
from tests.support.inputs import add_tokenizer, cli, copy_case, edit_json
from tests.support.serving import TEMPLATES, TOKENIZER, Scripted, text_of


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs the command on an engine that recites what it is given."""

    def running(form, said, *options, context=4096):
        text_of(folder := copy_case("llama", tmp_path), TEMPLATES[form])
        edit_json(folder / "config.json", vocab_size=TOKENIZER.get_vocab_size())
        engine = Scripted(context)
        engine.script, engine.target = [said], "cpu"
        monkeypatch.setattr("kogc.api.loader.open_engine", lambda *_: [contextlib.nullcontext(engine)])
        return cli("run", folder, "--prompt", "hi", *options)

    return running


def test_an_answer_goes_on_to_its_end(run):
    result = run("none", "x" * 3000 + "<|eos|>never")
    assert (result.exit_code, result.stdout) == (0, "x" * 3000 + "\n")


@pytest.mark.parametrize(
    ("options", "status"), [((), 1), (("--max-tokens", 500), 0), (("--json",), 0), (("--raw",), 0)]
)
def test_an_answer_that_the_context_cuts_fails_unless_a_script_can_know(run, options, status):
    result = run("none", "x" * 200, *options, context=100)
    assert (result.exit_code, "x" * 70 in result.stdout) == (status, True)
    assert result.stderr.count("the context of 100 tokens is full") == 1


THOUGHTS = {
    "harmony": "<|channel|>analysis<|message|>hm<|end|><|start|>assistant<|channel|>final<|message|>yes<|return|>no",
    "json": "<think>\nhm\n</think>\n\nyes<|eos|>",
    "xml": "hm\n</think>\n\nyes<|eos|>",  # its template opens <think>
}


@pytest.mark.parametrize("form", THOUGHTS)
def test_reasoning_goes_to_stderr(run, form):
    result = run(form, THOUGHTS[form])
    assert (result.exit_code, result.stdout, result.stderr.split()[0]) == (0, "yes\n", "hm")


def test_reasoning_in_json(run):
    report = json.loads(run("harmony", THOUGHTS["harmony"], "--json").stdout)
    assert (report["text"], report["reasoning"], report["finish_reason"]) == ("yes", "hm", "eos")


@pytest.mark.parametrize("options", [("--raw",), ("--parser", "none")])
def test_markers_that_are_not_parsed_are_shown(run, options):
    said = "<think>hm</think><|channel|>final<|message|>yes"
    assert run("harmony", said + "<|eos|>", *options).stdout == said + "\n"


@pytest.mark.parametrize("is_terminal", [False, True])
def test_a_terminal_gets_no_control_characters(monkeypatch, is_terminal):
    streams = {name: io.StringIO(newline="") for name in ("stdout", "stderr")}
    for name, stream in streams.items():
        stream.isatty = lambda: is_terminal
        monkeypatch.setattr(f"sys.{name}", stream)
    said, display = "é\t\x1b]52;c\x07\x9b2K\rb\b\u202e\r\nc", Display()
    for kind in (Reasoning, Content):
        for character in said:
            display.show(kind(character))
    display.close()
    shown = "é\t" + r"\x1b]52;c\x07\x9b2K\rb\x08\u202e" + "\nc" if is_terminal else said
    assert [stream.getvalue() for stream in streams.values()] == [shown + "\n", shown + "\n\n"]


@pytest.mark.parametrize(("listed", "is_added", "ends"), [(2, False, False), (2, True, True), (None, False, True)])
def test_a_letter_that_is_a_stale_end_token_of_the_config_ends_no_answer(tmp_path, listed, is_added, ends):
    tokenizer = add_tokenizer(folder := copy_case("llama", tmp_path))

    def tokens():
        options = "--target", "reference", "--raw", "--max-tokens", 3, "--json"
        return json.loads(cli("run", folder, "--prompt", "1", *options).stdout)["tokens"]

    whole = tokens()
    edit_json(folder / "config.json", eos_token_id=whole[0])
    edit_json(folder / "generation_config.json", eos_token_id=listed)
    tokenizer.add_tokens([tokenizer.id_to_token(whole[0])] * is_added)
    add_tokenizer(folder, tokenizer)
    assert len(whole) == 3
    assert tokens() == (whole[:1] if ends else whole)
