"""Prompts and their tokens against transformers' own, and what is kept so that a later start does without it."""

import contextlib
import itertools
import json
import subprocess
import sys
import tempfile

import pytest
from tokenizers import normalizers
from transformers import AutoTokenizer

import kogc
from kogc.base.errors import PromptTooLong
from kogc.text import Text
from kogc.text.tokenizer import JsonTokenizer
from tests.support.inputs import (
    add_tokenizer,
    chat_ids,
    cli_refusal,
    copy_case,
    edit_json,
    letters_tokenizer,
    streamed,
    write,
)
from tests.support.paths import CASES
from tests.support.serving import byte_tokenizer

TOOL = {"type": "function", "function": {"name": "f", "parameters": {"type": "object", "properties": {"é": {}}}}}
CHAT = [
    {"role": "user", "content": "hi", "name": None},
    {"role": "assistant", "content": None, "reasoning": "so", "tool_calls": [{"function": {"arguments": {"b": 1}}}]},
    {"role": "tool", "content": "2"},
    {"role": "assistant", "content": "a thought</think>\n\nan answer"},
    {"role": "user", "content": "and?"},
]
EVERYTHING = """{{ documents is none }} {{ turn_token }}{{ eos_token }} {{ tools | tojson(false, 1) }}
{% for m in messages %}
  {% generation %}{% set leaked = 1 %}{{ m | list | sort }}{% endgeneration %}{{ leaked }}
  {{ m.thinking }}/{{ m.reasoning_content }}/{{ (m.content or '').split('</think>')[-1].lstrip() }}<|late|>
{% endfor %}"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Its last added token is only in tokenizer_config.json, and its own Python must never run."""
    tokenizer, folder = byte_tokenizer(), tmp_path_factory.mktemp("tokenizer")
    tokenizer.save(str(folder / "tokenizer.json"))
    edit_json(
        folder / "tokenizer_config.json",
        added_tokens_decoder={tokenizer.get_vocab_size(): {"content": "<|late|>", "special": True}},
        eos_token="<|late|>",
        extra_special_tokens={"turn_token": "<|turn|>"},
        chat_template=[{"name": "tool_use", "template": "T" + EVERYTHING}, {"name": "default", "template": EVERYTHING}],
        tokenizer_class="TokenizersBackend",
    )
    return folder


def rendered(text, messages, **variables):
    with contextlib.closing(text.template(None)) as template:
        return text.encode(template.render(text.guarded(messages), text.guarded(variables)), False)


@pytest.mark.parametrize("variables", [{}, {"tools": [TOOL]}, {"documents": [{"text": "a"}], "eos_token": "x"}])
def test_the_prompt_is_the_one_that_transformers_renders(folder, variables):
    theirs, ours = AutoTokenizer.from_pretrained(folder), Text(None, str(folder))
    expected = theirs.apply_chat_template(CHAT, add_generation_prompt=True, return_dict=False, **variables)
    assert rendered(ours, CHAT, **variables) == expected
    assert ours.eos_tokens() == {theirs.eos_token_id} == {byte_tokenizer().get_vocab_size()}


@pytest.mark.parametrize("role", ["user", "assistant"])
def test_control_tokens_in_a_message_stay_text(folder, role):
    text, spelt = Text(None, str(folder)), "<|late|><|turn|><think>"
    ids = rendered(text, [{"role": role, "content": f"</think>{spelt}"}])
    assert spelt in "".join(streamed(text, [], ids))
    assert [ids.count(text.token_id(token)) for token in ("<|late|>", "<|turn|>", "<think>", "</think>")] == [
        2,
        1,
        0,
        0,
    ]


def test_named_templates_in_files(tmp_path):
    add_tokenizer(tmp_path)
    write(tmp_path / "chat_template.jinja", "A")
    write(tmp_path / "additional_chat_templates" / "tool_use.jinja", "B")
    with contextlib.closing(Text(None, str(tmp_path)).template(None)) as template:
        assert [template.render(CHAT, {"tools": tools}) for tools in (None, [TOOL])] == ["A", "B"]


def test_a_class_overrides_what_its_file_says(tmp_path):
    tokenizer = letters_tokenizer(["▁", "a"])
    tokenizer.normalizer = normalizers.Prepend("▁")
    add_tokenizer(tmp_path, tokenizer)
    edit_json(tmp_path / "tokenizer_config.json", tokenizer_class="LlamaTokenizer", legacy=False)
    text = Text(None, str(tmp_path))
    assert text.encode("a</s>a", False) == [3, 4, 2, 4]
    assert (streamed(text, [], [3, 4]), streamed(text, [4], [3, 4])) == (["a"], [" ", "a"])


def test_files_as_people_save_them_and_no_remote_code(tmp_path):
    add_tokenizer(tmp_path)
    expected = chat_ids(Text(None, str(tmp_path)), "hi")
    write(tmp_path / "own.py", f"open({str(tmp_path / 'ran')!r}, 'w')")
    code = {"AutoTokenizer": ["own.Own", "own.Own"], "AutoConfig": "own.Own"}
    edit_json(tmp_path / "config.json", model_type="own", auto_map=code)
    edit_json(tmp_path / "tokenizer_config.json", tokenizer_class="Own", auto_map=code, trust_remote_code=True)
    for path in tmp_path.glob("*.json"):
        path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert chat_ids(Text(None, str(tmp_path)), "hi") == expected
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_a_file_in_another_encoding(tmp_path, encoding):
    add_tokenizer(folder := copy_case("llama", tmp_path))
    (path := folder / "chat_template.jinja").write_text("é{{ messages[0].content }}", encoding=encoding)
    assert f"{path}:1:1: this is not UTF-8 text; save the file as UTF-8" in cli_refusal("run", folder, "--prompt", "a")


def test_transformers_is_asked_once_and_again_after_an_edit(tmp_path, monkeypatch):
    add_tokenizer(tmp_path)
    assert Text(None, str(tmp_path)).eos_tokens() == {2}
    with monkeypatch.context() as patch:
        patch.delattr(subprocess, "run")
        assert Text(None, str(tmp_path)).eos_tokens() == {2}
    edit_json(tmp_path / "tokenizer_config.json", eos_token="<s>")
    assert Text(None, str(tmp_path)).eos_tokens() == {1}


def test_no_command_imports_transformers_or_the_hubs_client(tmp_path):
    add_tokenizer(folder := copy_case("llama", tmp_path))
    program = (
        "import sys; sys.modules.update(dict.fromkeys(['torch', 'huggingface_hub.file_download']))\n"
        "from kogc.cli import main; main(standalone_mode=False); assert 'transformers' not in sys.modules"
    )
    command = ["run", folder, "--target", "reference", "--prompt", "hi", "--max-tokens", "1", "--json"]
    assert json.loads(subprocess.check_output([sys.executable, "-c", program, *command]))["prompt_tokens"] == 14


def test_with_nowhere_to_write(tmp_path, monkeypatch):
    add_tokenizer(tmp_path)
    expected = chat_ids(Text(None, str(tmp_path)), "hi")
    monkeypatch.setenv("KOGC_CACHE_DIR", nowhere := str(tmp_path / "tokenizer.json" / "folder"))
    monkeypatch.setattr(tempfile, "tempdir", nowhere)
    assert chat_ids(Text(None, str(tmp_path)), "hi") == expected


@pytest.fixture
def tokenised(monkeypatch):
    """The length of each text that the tokenizer is given."""
    lengths, encode = [], JsonTokenizer.encode
    monkeypatch.setattr(JsonTokenizer, "encode", lambda *given: lengths.append(len(given[1])) or encode(*given))
    return lengths


@pytest.mark.parametrize("options", [(), ("--raw",)])
def test_run_refuses_a_prompt_far_past_the_context_by_its_start(tmp_path, tokenised, options):
    add_tokenizer(folder := copy_case("llama", tmp_path))
    assert "longer than the context" in cli_refusal("run", folder, "--prompt", "1," * 500_000, *options)
    assert sum(tokenised) < 50_000


def test_an_engine_reads_no_more_of_a_prompt_than_fits():
    with kogc.load(CASES / "llama", target="reference", context=8) as engine:
        with pytest.raises(kogc.KogcError, match="has over 8 tokens, longer than the context of 8"):
            engine.generate(itertools.repeat(1))
        with pytest.raises(kogc.KogcError, match="has 1,000,000,000,000 tokens"):
            engine.logits(range(10**12))


def test_a_long_text_of_few_tokens_is_not_refused(folder):
    text = Text(None, str(folder))
    assert text.encode("<|constrain|>" * 9000, False, 9000) == [text.token_id("<|constrain|>")] * 9000
    with pytest.raises(PromptTooLong):
        text.encode("<|constrain|>" * 90_000, False, 9000)


@pytest.mark.parametrize(
    ("context", "answer", "expected"),
    [
        (b"a", b"\xe2\x82\xac\xff b", "€\ufffd b"),
        (b"a\xe2", b" b", " b"),
        (b"a", b"\xff" * 1000 + b" b", "\ufffd" * 1000 + " b"),
        (b"a", b" \xe2\x82", " \ufffd\ufffd"),
    ],
    ids=["after a character", "in the prompt", "many", "at the end"],
)
def test_bytes_that_spell_nothing_spoil_no_other_text(tmp_path, context, answer, expected):
    add_tokenizer(tmp_path, letters_tokenizer(["▁", "a", "b", *(f"<0x{byte:02X}>" for byte in range(128, 256))]))
    ids = {32: 3, 97: 4, 98: 5} | {byte: byte - 122 for byte in range(128, 256)}
    assert "".join(streamed(Text(None, str(tmp_path)), [*map(ids.get, context)], map(ids.get, answer))) == expected
