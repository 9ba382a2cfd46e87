"""Prints the tables of docs/predictions.md, from `kogc explain`. It needs no GPU."""

from __future__ import annotations

import json
import subprocess
import sys
from typing import Any

MODELS = "qwen3-8b", "laneformer-2b", "gpt-oss-120b", "deepseek-v3"
DECODING = [("llama-3.2-1b", "h100"), *((model, chip) for model in MODELS for chip in ("h200", "mi300x"))]
READERS = "qwen3-8b", "gpt-oss-120b", "deepseek-v3"
IN_DETAIL = [DECODING[0], ("laneformer-2b", "h200"), ("laneformer-2b", "mi300x"), ("gpt-oss-120b", "mi300x")]


def explained(model: str, chip: str, *options: str) -> dict[str, Any]:
    command = [sys.executable, "-m", "kogc", "explain", model, "--target", chip, "--json", *options]
    return dict(json.loads(subprocess.check_output(command)))


def table(head: list[str], rows: list[list[object]]) -> None:
    for row in (head, ["---"] * len(head), *rows):
        print(f"| {' | '.join(map(str, row))} |")
    print()


def main() -> None:
    facts = {pair: explained(*pair, "--draft-tokens", "3") for pair in DECODING}
    head = ["model", "GPUs", "tokens/s", "ceiling", "hand-offs", "MB polled in each GPU"]
    rows = [
        [
            f"`{model}`",
            f"{each['tp']} `{chip}`",
            "{:,.0f} to {:,.0f}".format(*each["predicted_tokens_per_s"]),
            f"{each['ceiling_tokens_per_s']:,.0f}",
            each["handoffs_per_token"],
            f"{each['polled_bytes_per_token'] / 1e6:,.0f}",
            "{:.3f} to {:.3f}".format(*each["predicted_first_token_s"]),
        ]
        for (model, chip), each in facts.items()
    ]
    table([*head, "seconds to the first token"], rows)
    rows = [
        [
            f"`{model}`",
            f"{each['tp']} `{chip}`",
            "{1:,.0f} / {0:,.0f}".format(*(1e6 / speed for speed in each["predicted_tokens_per_s"])),
            "{:,.0f} / {:,.0f}".format(*each["verify_step_us"]),
            "{:.2f} to {:.2f}".format(*each["verify_step_ratio"]),
        ]
        for (model, chip), each in facts.items()
    ]
    table(["model", "GPUs", "a plain step, µs", "a step of 4 tokens, µs", "in plain steps"], rows)
    times = [facts[pair]["predicted_us"] for pair in IN_DETAIL]
    rows = [[name, *("{:,.0f} / {:,.0f}".format(*each[name]) for each in times)] for name in times[0]]
    table(["activity", *(f"`{model}`, `{chip}`" for model, chip in IN_DETAIL)], rows)
    parts, rows = ["matrices", "attention", "maths", "collective"], []
    for model, chip in (pair for pair in DECODING if pair[0] in READERS):
        each = explained(model, chip, "--prompt-tokens", "32000")
        first_token = "{:.2f} to {:.2f}".format(*each["predicted_first_token_s"])
        cells = (f"{each['predicted_prompt_s'].get(part, [0])[-1]:.2f}" for part in parts)
        after = "{:,.0f} to {:,.0f}".format(*each["predicted_tokens_per_s"])
        rows.append([f"`{model}`", f"{each['tp']} `{chip}`", first_token, *cells, after])
    table(["model", "GPUs", "seconds to the first token", *parts, "tokens/s afterwards"], rows)


if __name__ == "__main__":
    main()
