"""A program of its own, which prints what transformers makes of a folder's tokenizer: a line of JSON, then the
tokenizer. So transformers' memory, logging and settings stay out of the process that asked.
"""

from __future__ import annotations

import json
import sys


def _describe(folder: str) -> str:
    from transformers import AutoTokenizer

    loaded = AutoTokenizer.from_pretrained(folder, trust_remote_code=False, local_files_only=True)
    if (tokenizer := getattr(loaded, "backend_tokenizer", None)) is None:
        raise ValueError(f"its class, {type(loaded).__name__}, does not read tokenizer.json")
    # A tokenizer saved after training keeps that run's settings, which would cut or pad the prompt.
    tokenizer.no_truncation()
    tokenizer.no_padding()
    templates = loaded.chat_template if isinstance(loaded.chat_template, dict) else {"default": loaded.chat_template}
    facts = {
        "named_tokens": loaded.special_tokens_map,
        "special_tokens": loaded.all_special_tokens,
        "templates": {name: source for name, source in templates.items() if isinstance(source, str)},
    }
    saved = json.loads(tokenizer.to_str())
    merges = [" ".join(pair) for pair in saved["model"].get("merges", ())]
    if merges and all(merge.count(" ") == 1 and not merge.startswith("#version") for merge in merges):
        saved["model"]["merges"] = merges  # every start reads them, and this form takes a quarter less time
    return f"{json.dumps(facts)}\n{json.dumps(saved, ensure_ascii=False, separators=(',', ':'))}"


if __name__ == "__main__":
    sys.modules["torch"] = None  # type: ignore[assignment]  # transformers would spend seconds importing it
    result, sys.stdout = sys.stdout.buffer, sys.stderr
    try:
        result.write(_describe(sys.argv[1]).encode())
    except BaseException as error:  # a Rust panic is not an Exception
        cause = f"it lacks the key {error}" if isinstance(error, KeyError) else str(error)
        sys.exit("\n" + " ".join(cause.split()))
