"""Quantised weights on the CPU: kogc beside llama.cpp, on SmolLM2-360M. `make bench` runs it.

llama.cpp's quantiser writes its files. kogc runs `--quantize`, and then those same files, which must tokenize alike.
The engines and the bandwidth probe take turns, and each ratio is the median of its rounds' ratios. A KL divergence is
the mean over a text, from the 16-bit weights run in fp32.
"""

from __future__ import annotations

import contextlib
import statistics
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics

import click
import gguf
from llama_cpp_peer import LlamaCpp, requantise, write_gguf

import kogc
from kogc.api.loader import Options, open_engine
from kogc.compiler.model import resolve
from kogc.text import Text
from kogc.tools.bandwidth import BandwidthProbe
from kogc.tools.bench import decode_speed, prompt_speed
from kogc.tools.check import sample_tokens
from kogc.tools.check.cost import cost_of

MODEL, PROMPT_TOKENS, TEXT_TOKENS = "HuggingFaceTB/SmolLM2-360M-Instruct", 512, 512
CASES = [("int8", "Q8_0"), ("int4", "Q4_0"), (None, "Q8_0"), (None, "Q4_0"), (None, "Q4_K_M")]
TEXT = topics["objects"]  # a page of Python's manual
ODD_TEXT = "<|im_start|>user\n  It's 12,345.678 °C — naïve 日本語 🙂\t\r\n\n  def f(x):   return x**2  <|im_end|>"
HEADINGS = (
    "kogc", "llama.cpp", "tokens/s", "its tokens/s", "ratio", "share of bandwidth", "its share",
    "prompt, tokens/s", "its prompt", "ratio", "KL", "its KL",
)  # fmt: skip


def measure(quantize: str | None, file: Path, ids: list[int], exact, threads: int, tokens: int, rounds: int) -> str:
    model, probe = resolve(MODEL if quantize else file), BandwidthProbe(threads)
    engine, manifest = open_engine(model, Options("cpu", blocks=threads, prompts="fast", quantize=quantize))
    assert manifest
    size = sum(int(each.n_bytes) for each in gguf.GGUFReader(file).tensors)
    with engine, contextlib.closing(LlamaCpp(file, threads)) as peer:
        text = Text(model.repository)
        if not quantize and any(
            text.encode(each, True) != peer.tokenize(each) for each in (ODD_TEXT, *topics.values())
        ):
            raise SystemExit(f"{file.name}: the two engines tokenize differently")
        costs = [cost_of(each.logits(ids), exact).kl_divergence for each in (engine, peer)]
        runs = []
        for seed in range(1, rounds + 1):
            peer.start(ids[:1])
            ours, bandwidth, theirs = decode_speed(engine, 1, tokens), probe.measure(), peer.decode_speed(ids[:tokens])
            reading, start = prompt_speed(engine, PROMPT_TOKENS, seed), time.perf_counter()
            peer.start(sample_tokens(PROMPT_TOKENS, engine.vocab, seed))
            its_reading = PROMPT_TOKENS / (time.perf_counter() - start)
            shares = ours * manifest.weight_bytes_per_token / bandwidth, theirs * size / bandwidth
            runs.append((ours, theirs, ours / theirs, *shares, reading, its_reading, reading / its_reading))
    cells = "{:.1f} | {:.1f} | {:.2f}x | {:.0%} | {:.0%} | {:.0f} | {:.0f} | {:.2f}x | {:.4f} | {:.4f}"
    figures = cells.format(*map(statistics.median, zip(*runs, strict=True)), *costs)
    return f"| {f'`{quantize}`' if quantize else 'the same file'} | {file.stem} | {figures} |"


@click.command(help=__doc__)
@click.option("--threads", default=2, show_default=True)
@click.option("--tokens", default=64, show_default=True, help="Tokens timed in each round.")
@click.option("--rounds", default=7, show_default=True)
def main(threads: int, tokens: int, rounds: int) -> None:
    repository = resolve(MODEL).repository
    assert repository
    ids = Text(repository).encode(TEXT, False)[:TEXT_TOKENS]
    with kogc.load(MODEL, target="reference") as reference:
        exact = reference.logits(ids)
    click.echo(f"| {' | '.join(HEADINGS)} |\n{'|---' * len(HEADINGS)}|")
    with tempfile.TemporaryDirectory() as scratch:
        write_gguf(repository.weights(), whole := Path(scratch, "F16.gguf"))
        files = {kind: requantise(whole, Path(scratch, f"{kind}.gguf"), kind) for kind in dict(map(reversed, CASES))}
        for quantize, kind in CASES:
            click.echo(measure(quantize, files[kind], ids, exact, threads, tokens, rounds))


if __name__ == "__main__":
    main()
