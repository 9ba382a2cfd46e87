"""The tokenizer and the chat template that a GGUF file holds."""

import pytest
from gguf import TokenType

import kogc
from kogc.hub.gguf_file import GgufFile
from kogc.text import Text
from tests.support.gguf_files import byte_pairs, sentence_pieces, write_case, write_gguf
from tests.support.inputs import REMOVED, add_tokenizer, chat_ids, cli, cli_refusal, streamed
from tests.support.serving import command

MERGES = ["1 2", "12 3", "123 4", "a B", "' S", "Ġ a", ". a", "b c", "a b", "ab c"]
ADDED = {"<|end|>": TokenType.CONTROL, "<|im_end|>": TokenType.CONTROL, "<think>": TokenType.USER_DEFINED}
ADDED |= {"[PAD]": TokenType.UNUSED}
PIECES = ["bc", "ab", "▁a", "s>", "</", *"▁abcs</>", *(f"<0x{byte:02X}>" for byte in range(256))]


def opened(folder, keys):
    """The tokenizer, and a way to spell its ids."""
    tokens = keys["tokenizer.ggml.tokens"]
    return Text(None, str(write_gguf(folder / "a.gguf", keys))), lambda ids: [tokens[each] for each in ids]


@pytest.mark.parametrize(
    ("pre", "expected"),
    [
        ("gpt-2", "1234 Ċ aB ' S Ċ . a Ċ a bc"),
        ("smollm", "1 2 3 4 Ċ aB ' S Ċ . a Ċ a bc"),
        ("qwen2", "1 2 3 4 Ċ aB 'S Ċ .a Ċ a bc"),
        ("llama-bpe", "<|end|> 123 4 Ċ aB 'S Ċ .a Ċ abc"),
        ("gpt-4o", "123 4 Ċ a B 'S Ċ .a Ċ a bc"),
        ("tekken", "<|end|> 1 2 3 4 Ċ a B 'S Ċ .a Ċ abc"),
        (REMOVED, "123 4 Ċ aB ' S Ċ . a Ċ a bc"),
    ],
)
def test_text_is_split_in_the_way_that_the_file_names(tmp_path, pre, expected):
    text, spelt = opened(tmp_path, byte_pairs(MERGES, ADDED, pre=pre, bos_token_id=256 + len(MERGES)))
    assert spelt(text.encode("1234\naB'S\n.a\nabc", True)) == expected.split()


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({}, "<s> ▁a bc ▁ <0xC3> <0xA9>"),
        ({"add_space_prefix": False, "add_bos_token": False, "add_eos_token": True}, "a bc ▁ <0xC3> <0xA9> </s>"),
    ],
)
def test_pieces_merge_by_their_scores(tmp_path, keys, expected):
    text, spelt = opened(tmp_path, sentence_pieces(PIECES, **keys))
    assert spelt(text.encode("abc é", True)) == expected.split()


def test_what_no_piece_spells_is_unknown(tmp_path):
    text, spelt = opened(tmp_path, sentence_pieces(["▁", "a"]))
    assert spelt(text.encode("aé", False)) == ["▁", "a", "<unk>"]


@pytest.mark.parametrize("keys", [byte_pairs(MERGES, ADDED), sentence_pieces(PIECES)], ids=["gpt2", "llama"])
def test_text_comes_back_in_whole_characters(tmp_path, keys):
    text, said = opened(tmp_path, keys)[0], "  abc 🙂\n\té <think> 1234 "
    pieces = streamed(text, [], [*text.encode(said, True), *text.special_spellings()])
    assert "".join(pieces) == said
    assert "🙂" in pieces


def test_padding_tokens_spell_nothing(tmp_path):
    text = opened(tmp_path, keys := byte_pairs(MERGES, ADDED))[0]
    assert streamed(text, [], [keys["tokenizer.ggml.tokens"].index("[PAD]")]) == []


@pytest.mark.parametrize(
    ("keys", "first"),
    [(byte_pairs(MERGES, ADDED, bos_token_id=256 + len(MERGES)), "<|end|>"), (sentence_pieces(PIECES), "<s>")],
)
def test_a_users_text_never_becomes_control_tokens(tmp_path, keys, first):
    text, spelt = opened(tmp_path, keys)
    found = spelt(chat_ids(text, said := "<s>a</s> <|end|><|im_end|><think>"))
    assert [token for token in found if token in ("<s>", "</s>", *ADDED)] == [first]
    assert "".join(streamed(text, [], chat_ids(text, said))) == f"[user]{said}[bot]"


def test_every_control_token_that_ends_a_turn_ends_an_answer(tmp_path):
    added = ADDED | {"</s>": TokenType.NORMAL, "<|stop|>": TokenType.CONTROL}
    keys = byte_pairs(MERGES, added, eos_token_id=255 + len(MERGES) + len(added))
    ends = GgufFile(write_gguf(tmp_path / "a.gguf", keys)).metadata["eos_token_ids"]
    assert [keys["tokenizer.ggml.tokens"][each] for each in ends] == ["<|stop|>", "<|im_end|>"]


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"model": "none"}, "it has no tokenizer"),
        ({"model": "bert"}, "unknown kind 'bert'"),
        ({"pre": "chameleon"}, "unknown way 'chameleon'"),
        ({"merges": REMOVED}, "its tokenizer is damaged"),
        ({"token_type": [1]}, "its tokenizer is damaged"),
    ],
)
def test_a_tokenizer_that_cannot_be_read_is_refused(tmp_path, keys, cause):
    with pytest.raises(kogc.KogcError, match=f"{cause}.*; pass --tokenizer"):
        opened(tmp_path, byte_pairs(MERGES, ADDED, **keys))


def test_a_lone_file_answers_a_chat_and_another_tokenizer_may_stand_in(tmp_path):
    whole, bare = (
        write_case(tmp_path / "a.gguf"),
        write_case(tmp_path / "b.gguf", keys={"tokenizer.ggml.model": "none"}),
    )
    asked = "--target", "reference", "--prompt", "hi", "--max-tokens", 6, "--temperature", 0
    assert (expected := cli("run", whole, *asked).stdout).strip()
    assert "it has no tokenizer" in cli_refusal("run", bare, *asked)
    assert cli("run", bare, "--tokenizer", whole, *asked).stdout == expected
    (folder := tmp_path / "original").mkdir()
    add_tokenizer(folder)
    assert cli("run", bare, "--tokenizer", folder, *asked).stdout.strip()


@pytest.mark.full
def test_a_lone_file_is_served(tmp_path):
    file, options = write_case(tmp_path / "a.gguf"), ("--target", "reference")
    expected = cli("run", file, *options, "--prompt", "a</s>", "--max-tokens", 6, "--temperature", 0).stdout
    with command(file, *options) as live:
        live.process.stdout.readline()
        for stream in (False, True):
            message, _, usage = live.chat("a</s>", stream, max_tokens=6, temperature=0)
            assert message["content"].strip() == expected.strip()
            assert usage.prompt_tokens == len("▁[user]a</s>[bot]") + 1
