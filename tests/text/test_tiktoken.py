"""Checkpoints whose tokenizer is a tiktoken rank file."""

import base64
import json
import shutil
import subprocess
import sys

import pytest

import kogc
from kogc.hub.repository import Repository
from kogc.text import Text
from tests.support.inputs import (
    REMOVED,
    add_tokenizer,
    chat_ids,
    cli,
    cli_refusal,
    copy_case,
    edit_json,
    edit_tensors,
    read_tensors,
    streamed,
    write,
)

BYTES = [bytes([byte]) for byte in range(256)]
EURO = "€".encode()
PAIRS = ["aa", "aB", "Ba", " a", "a'", "'s", "11", "1a", "!\n", "  ", "中文", "a中", "中a"]
TOKENS = [*BYTES, *(pair.encode() for pair in PAIRS), EURO[1:] + EURO[:1]]
BOS, EOS, TURN, THINK, UNNAMED = range(len(TOKENS), len(TOKENS) + 5)
ADDED = {
    str(BOS): {"content": "[BOS]", "special": True},
    str(EOS): {"content": "[EOS]", "special": True},
    str(TURN): {"content": "<|turn|>", "special": True},
    str(THINK): {"content": "<think>", "special": False},
}
KNOWN = {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]}
TEMPLATE = """
    {%- macro body(message) -%}{{ message.get('name') or message['content'] | tojson(separators=(',', ':')) }}
    {%- endmacro -%}
    {%- set last = namespace(at=-1) -%}
    {%- for at in range(messages | length - 1, -1, -1) -%}{%- set last.at = at -%}{%- break -%}{%- endfor -%}
    {%- for message in messages[last.at:] -%}<|turn|>{{ body(message) }}{%- endfor -%}
    {%- if add_generation_prompt and not (brief is defined and brief is false) -%}<think>{%- endif -%}
    """


def rank_lines(tokens):
    return b"".join(b"%s %d\n" % (base64.b64encode(token), rank) for rank, token in enumerate(tokens))


@pytest.fixture
def folder(tmp_path):
    folder = copy_case("llama", tmp_path)
    (folder / "tiktoken.model").write_bytes(rank_lines(TOKENS))
    named = {"bos_token": "[BOS]", "eos_token": "[EOS]", "tokenizer_class": "TikTokenTokenizer"}
    edit_json(folder / "tokenizer_config.json", added_tokens_decoder=ADDED, auto_map=KNOWN, **named)
    write(folder / "chat_template.jinja", TEMPLATE)
    write(folder / "tokenization_kimi.py", "raise SystemExit('the checkpoint ran')")
    return folder


@pytest.fixture
def text(folder):
    return Text(Repository(str(folder), True))


def refused_before_weights_load(folder, *options):
    (folder / "model.safetensors").write_bytes(b"not weights")
    return cli_refusal("run", folder, "--prompt", "hi", *options)


def test_run_answers_a_chat_prompt(folder):
    tensors = {name: value for name, value in read_tensors(folder).items() if value.shape[0] == 131}
    edit_tensors(folder, {name: value.repeat(5, axis=0) for name, value in tensors.items()})
    edit_json(folder / "config.json", vocab_size=5 * 131)
    result = json.loads(
        cli("run", folder, "--target", "reference", "--prompt", "hi", "--max-tokens", 6, "--json").stdout
    )
    with kogc.load(folder, target="reference") as engine:
        assert (result["prompt_tokens"], result["tokens"]) == (6, list(engine.generate([TURN, *b'"hi"', THINK], 6)))


@pytest.mark.parametrize(
    "pieces",
    [
        ["a", "Ba"],
        ["a", "中文", "a"],
        ["a'", "s"],
        ["11", "1", "1", "a"],
        ["a", "  ", " a"],
        ["!\n", "a"],
    ],
)
def test_merges_stay_inside_the_split_patterns_pieces(text, pieces):
    assert text.encode("".join(pieces), True) == [TOKENS.index(piece.encode()) for piece in pieces]


def test_added_and_reserved_tokens_are_found_in_text(text):
    last = BOS + 255
    assert text.encode(f"[BOS]a<think><|reserved_token_{last}|>", True) == [BOS, ord("a"), THINK, last]
    assert max(text.encode(f"<|reserved_token_{last + 1}|><|reserved_token_{BOS}|>", True)) < BOS
    assert text.eos_tokens() == {EOS}


def test_the_longer_of_two_added_tokens_wins(folder):
    edit_json(folder / "tokenizer_config.json", added_tokens_decoder=ADDED | {"600": {"content": "<think>!"}})
    assert Text(None, str(folder)).encode("<think>!<think>", True) == [600, THINK]


def test_long_text_is_cut_at_fixed_places(text):
    a, pair = ord("a"), TOKENS.index(b"aa")
    assert text.encode("b" + "a" * 25_002, True) == [ord("b"), *[pair] * 12_499, a, pair, a]
    assert text.encode("b\n" * 199_999 + "\naa", True)[-2:] == [a, a]
    assert text.encode(" " * 1_000_000, True) == [TOKENS.index(b"  ")] * 500_000
    assert text.encode("a" * 24_998 + "<|turn|>", True)[-1] == TURN


def test_decoding_skips_special_tokens_and_unknown_ids(text):
    tokens = [BOS, TURN, THINK, ord("a"), UNNAMED, BOS + 256, 2**30, EOS]
    assert "".join(streamed(text, [ord("a")], tokens)) == f"<think>a<|reserved_token_{UNNAMED}|>"


def test_a_token_listed_as_special_is_skipped(folder):
    edit_json(folder / "tokenizer_config.json", additional_special_tokens=["<think>"])
    assert "".join(streamed(Text(None, str(folder)), [0], [THINK, ord("a")])) == "a"


def test_characters_split_across_tokens_are_streamed_whole(text):
    assert streamed(text, [*EURO, *EURO], "😀é b".encode()) == ["😀", "é", " ", "b"]
    straddling = [EURO[0], *[len(TOKENS) - 1] * 12, *EURO[1:], EURO[0]]
    assert "".join(streamed(text, [0], straddling)) == "€" * 13 + "\ufffd"


def test_which_tokenizer_is_used(folder):
    other = shutil.copy(folder / "tiktoken.model", folder / "other.model")
    assert Text(None, str(folder)).path == folder / "tiktoken.model"
    text = Text(None, str(other))
    assert text.encode(text.chat("é")[0], False) == [TURN, *'"é"'.encode(), THINK]
    add_tokenizer(folder)
    assert Text(None, str(folder)).path == folder / "tokenizer.json"
    assert "no such tokenizer" in refused_before_weights_load(folder, "--tokenizer", "gone/tiktoken.model")


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"auto_map": REMOVED, "tokenizer_class": "OtherTokenizer"}, "its class, `OtherTokenizer`, is unknown"),
        ({"auto_map": {"AutoTokenizer": ["mine.TikTokenTokenizer", None]}}, "`mine.TikTokenTokenizer`, is unknown"),
        ({"auto_map": [None, "mine.TikTokenTokenizer"]}, "`mine.TikTokenTokenizer`, is unknown"),
        ({"auto_map": REMOVED, "tokenizer_class": REMOVED}, "names a `tokenizer_class`"),
        ({"add_bos_token": True}, "it sets `add_bos_token`"),
        ({"added_tokens_decoder": REMOVED}, "has an `added_tokens_decoder`"),
    ],
)
def test_an_unknown_class_is_refused(folder, settings, cause):
    edit_json(folder / "tokenizer_config.json", **settings)
    assert cause in refused_before_weights_load(folder, "--raw")


def test_with_no_class_named_the_familys_own_is_meant(folder):
    edit_json(folder / "tokenizer_config.json", auto_map=REMOVED, tokenizer_class=REMOVED)
    edit_json(folder / "config.json", model_type="kimi_k2")
    assert chat_ids(Text(None, str(folder)), "hi") == [TURN, *b'"hi"', THINK]


def test_an_added_token_may_spell_what_a_rank_does(folder):
    edit_json(folder / "tokenizer_config.json", added_tokens_decoder=ADDED | {"600": {"content": " a"}})
    assert streamed(Text(None, str(folder)), [], [600, TOKENS.index(b" a"), *range(128)]) == [
        " a",
        " a",
        *map(chr, range(128)),
    ]


def test_tiktoken_is_imported_only_when_needed_and_writes_nothing(folder, tmp_path, monkeypatch):
    monkeypatch.setenv("TIKTOKEN_CACHE_DIR", str(cache := tmp_path / "tiktoken-cache"))
    program = "import sys, kogc.text as t; print('tiktoken' in sys.modules, t.Text(None, sys.argv[1]).encode('h', 1))"
    assert subprocess.check_output([sys.executable, "-c", program, folder], text=True) == "False [104]\n"
    assert not cache.exists()


def test_without_the_extra(folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "tiktoken", None)
    assert "needs kogc's `tiktoken` extra; run `pip install tiktoken`" in refused_before_weights_load(folder)


DAMAGE = {
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1",
    "it is binary": b"\n\x0e\n\x05<unk>\x15\x00\x00\x80\xbf",
    "the single byte 0x00 has no rank": b"",
    "the single byte 0x68 has no rank": rank_lines([token for token in TOKENS if token != b"h"]),
    "257:1: this is not a tiktoken rank file": rank_lines(BYTES) + b"YWE=",
    "expected a token in base64": rank_lines(BYTES) + b"Y!E= 256",
    "and its rank": rank_lines(BYTES) + b"YWE= many",
    "has a rank already": rank_lines([*BYTES, b"a"]),
    "none of its 257 tokens has rank 256": rank_lines(BYTES) + b"YWE= 7",
    "has rank 256": rank_lines(BYTES) + b"YWE= -99999999999",
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_a_damaged_rank_file(folder, capfd, cause):
    (path := folder / "tiktoken.model").write_bytes(DAMAGE[cause])
    assert (message := refused_before_weights_load(folder)).startswith(f"error: {path}:")
    assert cause in message
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize(
    ("added", "cause"),
    [
        (["[BOS]"], "must be an object"),
        (ADDED | {"-1": {"content": "x"}}, "`-1` is not a token id"),
        (ADDED | {"9" * 30: {"content": "x"}}, "is not a token id"),
        (ADDED | {"5": {"content": "x"}}, "id 5 belongs to one of the rank file's"),
        (ADDED | {"300": "x"}, "id 300 needs text"),
        (ADDED | {"300": {"content": ""}}, "id 300 needs text"),
        (ADDED | {"300": {"content": "\ud800"}}, "id 300 needs text"),
        (ADDED | {"300": {"content": "[EOS]"}}, f"ids {EOS} and 300 are both `[EOS]`"),
        ({"9000": {"content": "[BOS]"}}, "is that file cut short?"),
        ({str(BOS): {"content": "[BOS]"}}, "eos_token `[EOS]` is not in"),
    ],
)
def test_bad_added_tokens(folder, added, cause):
    path = edit_json(folder / "tokenizer_config.json", added_tokens_decoder=added)
    assert (message := refused_before_weights_load(folder)).startswith(f"error: {path}:")
    assert cause in message
