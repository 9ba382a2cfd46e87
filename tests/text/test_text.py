"""Tokenizers, chat templates and streamed text, through `kogc run`."""

import json
import sys

import numpy as np
import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import kogc
from tests.support.inputs import (
    REMOVED,
    add_tokenizer,
    cli,
    cli_refusal,
    copy_case,
    edit_json,
    edit_tensors,
    letters_tokenizer,
    write,
)

CONTENT = "{{ messages[0].content }}"
RECITER = """
    params: {vocab: %d, step: 64}
    checkpoint: .
    weights:
      script: script [step, vocab]
    decode: |
      logits = script[step=pos]
    """


@pytest.fixture
def folder(tmp_path):
    add_tokenizer(folder := copy_case("llama", tmp_path))
    return folder


def run(model, prompt, *options):
    result = cli("run", model, "--target", "reference", "--prompt", prompt, "--json", *options)
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)


def assert_model_saw(folder, text, prompt, *options):
    """Its answer is the one that it gives to the text's own tokens."""
    ids = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text, add_special_tokens=False).ids
    result = run(folder, prompt, "--max-tokens", 8, *options)
    with kogc.load(folder, target="reference") as engine:
        assert (result["prompt_tokens"], result["tokens"]) == (len(ids), list(engine.generate(ids, 8)))


def refused_before_weights_load(folder, *options):
    (folder / "model.safetensors").write_bytes(b"not weights")
    return cli_refusal("run", folder, "--prompt", "hi", *options)


def recite(folder, tokenizer, prompt, answer):
    """What `kogc run` prints when the model's answer is these tokens."""
    script = [*add_tokenizer(folder, tokenizer).encode(prompt).ids[1:], *answer]
    vocab = tokenizer.get_vocab_size()
    edit_tensors(folder, {"script": np.eye(vocab, dtype=np.float32)[script + [0] * (64 - len(script))]})
    spec = write(folder / "spec.yaml", RECITER % vocab)
    return cli("run", spec, "--target", "reference", "--raw", "--prompt", prompt, "--max-tokens", len(answer)).stdout


def test_the_chat_template_wraps_the_prompt_with_one_bos(folder):
    assert_model_saw(folder, "<s>[user]hi {{ 1 }}[bot]", "hi {{ 1 }}")


def test_raw_adds_only_the_tokenizers_own_bos(folder):
    assert_model_saw(folder, "<s>hi", "hi", "--raw")


def test_where_a_template_is_found(folder, tmp_path):
    named = [{"name": "tool_use", "template": "no"}, {"name": "default", "template": "{{ bos_token }}A" + CONTENT}]
    edit_json(folder / "tokenizer_config.json", chat_template=named, bos_token={"content": "<s>"})
    assert_model_saw(folder, "<s>Ahi", "hi")
    (folder / "chat_template.jinja").write_bytes(f"\ufeff{{% if true %}}\r\nBB{CONTENT}{{% endif %}}\r\n".encode())
    assert_model_saw(folder, "BBhi", "hi")
    assert_model_saw(folder, "CCCChi", "hi", "--chat-template", write(tmp_path / "mine.jinja", "CCCC" + CONTENT))


def test_templates_have_the_helpers_that_transformers_gives_them(folder):
    loop = "{% for m in messages %}{% generation %}{{ m.content | tojson }}{% endgeneration %}{% break %}{% endfor %}"
    write(folder / "chat_template.jinja", loop + "{{ strftime_now('%Y') | length }}")
    assert_model_saw(folder, '"<β>"4', "<β>")


def test_saved_truncation_and_padding_do_not_touch_the_prompt(folder):
    tokenizer = add_tokenizer(folder)
    tokenizer.enable_truncation(4)
    tokenizer.enable_padding(length=40)
    add_tokenizer(folder, tokenizer)
    assert run(folder, "0123456789", "--raw", "--max-tokens", 1)["prompt_tokens"] == 11


@pytest.mark.parametrize(
    ("template", "line", "cause"),
    [
        ("\n{% for m in messages %}", 2, "Unexpected end of template"),
        ("\n{{ raise_exception('a system message is needed') }}", 2, "a system message is needed"),
        ("\n{{ messages[1].content }}", 2, "no element 1"),
        ("User: {{ prompt }}", 1, "it leaves the prompt out"),
        ("{{ ''.__class__.__mro__ }}", 1, "unsafe"),
        ("{{ messages.clear() }}", 1, "unsafe"),
        ("{% include 'config.json' %}", 1, "no loader"),
        ("{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}", 1, "past the limit"),
        (CONTENT + "{{ 'a' * 9999999 }}", 1, "over the limit"),
        pytest.param(
            "{{ 'a' * 2 * 10**9 }}",
            1,
            "too much memory",
            marks=pytest.mark.skipif(sys.platform != "linux", reason="only Linux limits an address space"),
        ),
    ],
)
def test_an_unusable_template(folder, template, line, cause):
    (path := folder / "chat_template.jinja").write_text(template)
    message = refused_before_weights_load(folder)
    assert message.startswith(f"error: {path}:{line}:1: this chat template cannot be used")
    assert cause in message


def test_no_template(folder):
    edit_json(folder / "tokenizer_config.json", chat_template=REMOVED)
    assert "there is no chat template; pass --raw" in refused_before_weights_load(folder)


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("tokenizer.json", '{"model": {"type": "BPE", "vo', "invalid JSON"),
        ("tokenizer.json", "{}", "this tokenizer cannot be used"),
        ("tokenizer.json", "version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
        ("tokenizer_config.json", '{"a": 1,}', "invalid JSON"),
    ],
)
def test_an_unusable_tokenizer(folder, name, text, cause):
    path = write(folder / name, text)
    assert (message := refused_before_weights_load(folder)).startswith(f"error: {path}:")
    assert cause in message


def test_a_tokenizer_of_another_model(folder):
    add_tokenizer(folder, letters_tokenizer([*map(chr, range(0x400, 0x500)), "h", "i"]))
    assert "token id 260, out of range for a vocabulary of 131" in refused_before_weights_load(folder, "--raw")


def test_a_tokenizer_from_elsewhere(folder, tmp_path):
    bare = copy_case("llama", tmp_path / "bare")
    assert "no tokenizer.json or tiktoken.model; pass --tokenizer" in cli_refusal("run", bare, "--prompt", "hi")
    answers = [run(bare, "hi", "--max-tokens", 4, "--tokenizer", path) for path in (folder, folder / "tokenizer.json")]
    assert [answer["text"] for answer in answers] == [run(folder, "hi", "--max-tokens", 4)["text"]] * 2


@pytest.mark.parametrize(("prompt", "answer"), [("a", " b a"), ("a", "€😀 b€"), ("€€", "€a")])
def test_spaces_and_characters_spelt_in_bytes_are_streamed_whole(tmp_path, prompt, answer):
    tokenizer = letters_tokenizer(["▁", "a", "b", *(f"<0x{byte:02X}>" for byte in range(128, 256))])
    assert recite(tmp_path, tokenizer, prompt, tokenizer.encode(answer).ids[1:]) == answer + "\n"


def test_tokens_that_each_end_inside_a_character(tmp_path):
    spelt = pre_tokenizers.ByteLevel(add_prefix_space=False).pre_tokenize_str("€")[0][0]
    tokens = ["a", spelt[0], spelt[1:] + spelt[0], spelt[1:]]
    tokenizer = Tokenizer(models.WordLevel({token: i for i, token in enumerate(tokens)}, "a"))
    tokenizer.decoder = decoders.ByteLevel()
    assert recite(tmp_path, tokenizer, "a", [1, *[2] * 12, 3, 1]) == "€" * 13 + "\ufffd\n"


def test_the_tokenizers_eos_ends_the_answer_and_is_not_shown(tmp_path):
    assert recite(tmp_path, letters_tokenizer(["a", "b"]), "a", [4, 3, 2, 4]) == "ba\n"
