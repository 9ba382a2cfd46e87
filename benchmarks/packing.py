"""How fast stored weights become a kernel's streams, and the host memory that it takes. It needs no GPU.

One layer of a model, with 32 experts, is saved with random bytes, and packed from the page cache. What a GPU's loader
would upload is dropped, so the copy to the device is not counted.
"""

from __future__ import annotations

import contextlib
import json
import math
import os
import tempfile
import time
import tracemalloc
from collections.abc import Iterator
from pathlib import Path

import click
import numpy as np
from numpy.typing import NDArray

from kogc.base.host import usable_cores
from kogc.compiler.model import Model, resolve
from kogc.compiler.pipeline import generate
from kogc.runtime.pack import pack
from kogc.target import load_target

_ROUTED = "first_k_dense_replace: 0"
MODELS = {"gpt-oss-120b": "", "deepseek-v3": _ROUTED, "kimi-k2.6": _ROUTED, "qwen3-30b-a3b": ""}
_CUT = "extends: {}\nparams: {{layers: 1, expert: 32, vocab: 1024, {}}}\n"
_ITEM_BYTES = {"BF16": 2, "F32": 4, "I32": 4, "U8": 1, "F8_E4M3": 1}


class Dropped:
    def write(self, address: int, offset: int, data: NDArray[np.uint8]) -> None:
        pass

    @contextlib.contextmanager
    def filling(self, address: int, offset: int, size: int) -> Iterator[NDArray[np.uint8]]:
        yield np.zeros(size, np.uint8)


def tensors(model: Model) -> Iterator[tuple[str, str, tuple[int, ...]]]:
    for weight in (file for each in model.graph.weights for file in each.files):
        name, (*rows, columns) = weight.tensors[1], weight.usual_shape
        if weight.format == "fp8":
            yield f"{name}.weight", "F8_E4M3", (*rows, columns)
            yield f"{name}.weight_scale_inv", "F32", (-(-rows[0] // 128), -(-columns // 128))
        elif weight.format == "mxfp4":
            yield f"{name}_blocks", "U8", (*rows, columns // 32, 16)
            yield f"{name}_scales", "U8", (*rows, columns // 32)
        elif weight.format == "int4":
            yield f"{name}.weight_packed", "I32", (*rows, columns // 8)
            yield f"{name}.weight_scale", "BF16", (*rows, columns // 32)
        else:
            yield name, "BF16", (*rows, columns)


def save(model: Model, path: Path) -> int:
    header, end = {}, 0
    for name, dtype, shape in dict.fromkeys(tensors(model)):
        size = math.prod(shape) * _ITEM_BYTES[dtype]
        header[name], end = {"dtype": dtype, "shape": shape, "data_offsets": [end, end + size]}, end + size
    noise, text = np.random.default_rng(0).integers(64, size=1 << 24, dtype=np.uint8), json.dumps(header).encode()
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for start in range(0, end, noise.size):
            file.write(noise[: end - start].data)
        os.fsync(file.fileno())
    return end


@click.command(help=__doc__)
@click.option("--target", default="mi300x", show_default=True)
def main(target: str) -> None:
    cores = sorted(os.sched_getaffinity(0))
    click.echo(f"| model | GB/s on 1 core | on {usable_cores()} | peak MB |\n|---|---|---|---|")
    for name, more in MODELS.items():
        with tempfile.TemporaryDirectory() as scratch:
            (spec := Path(scratch, "cut.yaml")).write_text(_CUT.format(name, more))
            size = save(resolve(spec, weights=False), Path(scratch, "model.safetensors"))
            model = resolve(spec, scratch)
            checkpoint, places = model.open_weights(), [(Dropped(), 0)] * model.spec.tp
            _, manifest = generate(model, load_target(target, ranks=model.spec.tp), checkpoint.formats())
            speeds = []
            for allowed in (cores[:1], cores):
                os.sched_setaffinity(0, allowed)
                start = time.perf_counter()
                pack(manifest, checkpoint, places, places, lambda *_: None)
                speeds.append(size / (time.perf_counter() - start) / 1e9)
            tracemalloc.start()
            pack(manifest, checkpoint, places, places, lambda *_: None)
            click.echo(
                f"| {name} | {speeds[0]:.2f} | {speeds[1]:.2f} | {tracemalloc.get_traced_memory()[1] / 1e6:,.0f} |"
            )
            tracemalloc.stop()


if __name__ == "__main__":
    main()
