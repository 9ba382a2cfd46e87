"""`kogc run`."""

from __future__ import annotations

import contextlib
import io
import json
import sys
import time
from collections.abc import Iterable, Iterator
from typing import Any

import click

from kogc.cli.common import engine_options, start_engine, text_options
from kogc.errors import KogcError


@click.command()
@engine_options
@click.option("--prompt", required=True, help="The user's message.")
@click.option("--max-tokens", type=click.IntRange(0), default=256, show_default=True)
@click.option("--temperature", type=float, default=0.0, show_default=True, help="0 always takes the likeliest token.")
@click.option("--top-k", type=int, default=0, show_default=True, help="Sample from the k likeliest tokens; 0 is all.")
@click.option(
    "--top-p",
    type=float,
    default=1.0,
    show_default=True,
    help="Sample from the likeliest tokens with this total probability.",
)
@click.option("--seed", type=int, default=0, show_default=True)
@click.option("--raw", is_flag=True, help="Continue the prompt as it is, with no chat template.")
@text_options
def run(
    model: str,
    checkpoint: str | None,
    context: int | None,
    as_json: bool,
    prompt: str,
    max_tokens: int,
    temperature: float,
    top_k: int,
    top_p: float,
    seed: int,
    raw: bool,
    tokenizer: str | None,
    chat_template: str | None,
    **options: Any,
) -> None:
    """Stream MODEL's answer to a prompt."""
    from kogc.engine import check_prompt
    from kogc.model import resolve
    from kogc.sampling import Sampling
    from kogc.text import Text

    # All that can be wrong with the request is found before any weight is read.
    if not prompt:
        raise KogcError("the prompt is empty")
    if raw and chat_template:
        raise click.UsageError("--raw uses no chat template, so it cannot go with --chat-template")
    Sampling.checked(temperature, top_k, top_p, seed)
    resolved = resolve(model, checkpoint, context)
    text = Text(resolved.repository or resolved.own_repository, tokenizer)
    ids = text.encode(prompt, add_special_tokens=True) if raw else text.chat(prompt, chat_template)
    check_prompt(ids, resolved.context)
    if isinstance(vocab := resolved.config.values.get("vocab_size"), int) and max(ids) >= vocab:
        raise KogcError(
            f"{text.path}: this tokenizer gives token id {max(ids)}, out of range for a vocabulary of {vocab:,}"
        )

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    with start_engine(resolved, **options)[0] as engine:
        engine.eos_tokens |= text.eos_tokens()
        tokens, times, pieces = list[int](), [time.perf_counter()], []

        def recorded(stream: Iterable[int]) -> Iterator[int]:
            for token in stream:
                tokens.append(token)
                times.append(time.perf_counter())
                if token not in engine.eos_tokens:
                    yield token

        with contextlib.closing(engine.generate(ids, max_tokens, temperature, top_k, top_p, seed)) as stream:
            for piece in text.stream(ids, recorded(stream)):
                pieces.append(piece)
                if not as_json:
                    print(piece, end="", flush=True)

    speed = (len(tokens) - 1) / (times[-1] - times[1]) if len(tokens) > 1 else None
    ending = (
        "eos"
        if tokens and tokens[-1] in engine.eos_tokens
        else "max_tokens"
        if len(tokens) == max_tokens
        else "context"
    )
    method = "emulated" if options["emulate"] else "measured"
    result = {
        "text": "".join(pieces),
        "tokens": tokens,
        "prompt_tokens": len(ids),
        "finish_reason": ending,
        "tokens_per_s": speed,
        "method": method,
    }
    print(json.dumps(result) if as_json else "", flush=True)
    timing = (f", the first after {times[1] - times[0]:.2f} s" if tokens else "") + (
        f", then {speed:,.1f} tokens/s" if speed else ""
    )
    cut = "; stopped at --max-tokens" if ending == "max_tokens" else ""
    click.echo(f"{len(ids):,} prompt tokens, {len(tokens):,} new{timing} ({method} on {engine.target}){cut}", err=True)
