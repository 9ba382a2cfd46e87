"""`kogc run`."""

from __future__ import annotations

import contextlib
import json
import time
from typing import Any

import click

from kogc.base.errors import KogcError
from kogc.cli.common import draft_options, engine_options, start_engine, text_options


@click.command()
@engine_options
@draft_options()
@click.option("--prompt", required=True, help="The user's message.")
@click.option("--max-tokens", type=click.IntRange(0), help="Stop after so many. [default: the whole answer]")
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
    max_tokens: int | None,
    temperature: float,
    top_k: int,
    top_p: float,
    seed: int,
    raw: bool,
    tokenizer: str | None,
    chat_template: str | None,
    parser: str,
    **options: Any,
) -> None:
    """Stream MODEL's answer to a prompt."""
    from kogc.abi.sampling import Sampling
    from kogc.answers.formats import NONE, choose_format
    from kogc.answers.pieces import Content, Piece, Reasoning
    from kogc.answers.reader import Reader
    from kogc.api.engine import check_prompt
    from kogc.cli.display import Display
    from kogc.compiler.model import resolve
    from kogc.text import Text

    # All that can be wrong with the request is found before any weight is read.
    if not prompt:
        raise KogcError("the prompt is empty")
    if raw and chat_template:
        raise click.UsageError("--raw uses no chat template, so it cannot go with --chat-template")
    if raw and parser not in ("auto", "none"):
        raise click.UsageError("--raw parses nothing, so it cannot go with --parser")
    Sampling.checked(temperature, top_k, top_p, seed)
    resolved = resolve(model, checkpoint, context)
    text = Text(resolved.repository or resolved.own_repository, tokenizer)
    prompt, template = (prompt, "") if raw else text.chat(prompt, chat_template)
    reader = Reader(text, NONE if raw else choose_format(parser, template, text))
    ids = text.encode(prompt, add_special_tokens=raw, context=resolved.context)  # a template writes its own
    check_prompt(ids, resolved.context)
    if isinstance(vocab := resolved.config.values.get("vocab_size"), int) and max(ids) >= vocab:
        raise KogcError(
            f"{text.path}: this tokenizer gives token id {max(ids)}, out of range for a vocabulary of {vocab:,}"
        )

    tokens, pieces, display = list[int](), list[Piece](), Display()

    def take(new: list[Piece]) -> None:
        pieces.extend(new)
        for piece in () if as_json else new:
            display.show(piece)

    with start_engine(resolved, **options)[0] as engine:
        engine.eos_tokens -= text.ordinary(resolved.overruled_eos_tokens())
        eos = engine.eos_tokens = reader.eos_tokens(engine.eos_tokens)
        answer = reader.continuation(ids, eos) if raw else reader.reply(prompt, eos)
        room, times = engine.context - len(ids), [time.perf_counter()]
        most = room if max_tokens is None else min(max_tokens, room)
        with contextlib.closing(engine.generate(ids, most, temperature, top_k, top_p, seed)) as stream:
            for token in stream:
                tokens.append(token)
                times.append(time.perf_counter())
                take(answer.add(token))
        take(answer.finish())

    speed = (len(tokens) - 1) / (times[-1] - times[1]) if len(tokens) > 1 else None
    ending = "eos" if answer.ended else "max_tokens" if len(tokens) == max_tokens else "context"
    method = "emulated" if options["emulate"] else "measured"
    reasoning = "".join(piece.text for piece in pieces if isinstance(piece, Reasoning))
    result = {
        "text": "".join(piece.text for piece in pieces if isinstance(piece, Content)),
        **({"reasoning": reasoning} if reasoning else {}),
        "tokens": tokens,
        "prompt_tokens": len(ids),
        "finish_reason": ending,
        "tokens_per_s": speed,
        "tokens_per_step": len(tokens) / engine.steps if tokens else None,
        "method": method,
    }
    print(json.dumps(result), flush=True) if as_json else display.close()
    timing = (f", the first after {times[1] - times[0]:.2f} s" if tokens else "") + (
        f", then {speed:,.1f} tokens/s at {result['tokens_per_step']:.2f} a step" if speed else ""
    )
    cut = "; stopped at --max-tokens" if ending == "max_tokens" else ""
    click.echo(f"{len(ids):,} prompt tokens, {len(tokens):,} new{timing} ({method} on {engine.target}){cut}", err=True)
    if ending == "context":
        cause = f"the context of {engine.context:,} tokens is full, so the answer is cut short"
        # A raw text need have no end, and a limit that the user set is no surprise.
        if max_tokens is None and context is None and not raw and not as_json:
            raise KogcError(f"{cause}; raise --context, or pass --max-tokens to accept a part")
        click.echo(cause, err=True)
