"""A user's text gives the tokens that a tokenizer with no control tokens would give."""

import base64

import pytest
from tokenizers import AddedToken, normalizers, pre_tokenizers

from kogc.text import Text
from tests.support.inputs import add_tokenizer, chat_ids, edit_json, letters_tokenizer, write

PLAIN = "a<s> <think>[END]b  </s"
LETTERS = ["▁", *sorted(set(PLAIN.lower() + PLAIN) - {" "})]


@pytest.mark.parametrize("lowercase", [False, True])
def test_a_json_tokenizer_keeps_its_other_rules(tmp_path, lowercase):
    """Its normalizer, the space that it puts first, added tokens that are only text, and those that eat spaces."""
    plain, full = letters_tokenizer(LETTERS), letters_tokenizer(LETTERS)
    for tokenizer in (plain, full):
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        tokenizer.normalizer = normalizers.Lowercase() if lowercase else normalizers.NFC()
        tokenizer.add_tokens(["  "])
    plain.encode_special_tokens = True
    full.add_tokens([AddedToken("<think>", normalized=True)])
    full.add_special_tokens([AddedToken("[END]", lstrip=True)])
    add_tokenizer(tmp_path, full)
    text = Text(None, str(tmp_path))
    expected = plain.encode(PLAIN, add_special_tokens=False).ids + [full.token_to_id(t) for t in ("[END]", "<think>")]
    assert text.encode(text.guarded(PLAIN) + " [END]<think>", False) == expected


def test_a_tiktoken_tokenizer_and_the_prompt_of_run(tmp_path):
    write(tmp_path / "tiktoken.model", "".join(f"{base64.b64encode(bytes([i])).decode()} {i}\n" for i in range(256)))
    added = {"256": {"content": "[END]", "special": True}, "257": {"content": "<think>"}}
    template = "{{ messages[0].content }}[END]<think>"
    settings = {"tokenizer_class": "TikTokenTokenizer", "added_tokens_decoder": added, "chat_template": template}
    edit_json(tmp_path / "tokenizer_config.json", **settings)
    assert chat_ids(Text(None, str(tmp_path)), PLAIN) == [*PLAIN.encode(), 256, 257]
