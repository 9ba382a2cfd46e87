"""A Llama's greedy step in PyTorch, replayed as one CUDA graph: `torch_baseline.py CONFIG_JSON DEVICE CONTEXT TOKENS`.

With 0 tokens it times a prompt of CONTEXT instead. It has bf16 random weights, fused projections and a static cache,
and no torch.compile. It imports nothing of kogc, so that another Python can run it. It exits with 3 if there is no
PyTorch for a GPU.
"""

from __future__ import annotations

import json
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

try:
    import torch
    from torch.nn import functional
except ImportError:
    sys.exit(3)

_RUNS = 5


class Llama:
    def __init__(self, config: dict[str, Any], length: int) -> None:
        hidden, ffn, self.heads = (config[key] for key in ("hidden_size", "intermediate_size", "num_attention_heads"))
        self.kv, self.eps = config["num_key_value_heads"], config["rms_norm_eps"]
        self.dim = dim = config.get("head_dim") or hidden // self.heads

        def random(*shape: int) -> torch.Tensor:
            return torch.randn(shape, dtype=torch.bfloat16) * shape[-1] ** -0.5

        self.length = -(-length // 16) * 16  # the fused attention kernels want aligned masks
        shapes = (
            ((self.heads + 2 * self.kv) * dim, hidden),
            (hidden, self.heads * dim),
            (2 * ffn, hidden),
            (hidden, ffn),
            (2, self.kv, self.length, dim),
        )
        self.layers = [[random(*shape) for shape in shapes] for _ in range(config["num_hidden_layers"])]
        self.embed, self.gain = random(config["vocab_size"], hidden), torch.ones(hidden, dtype=torch.bfloat16)
        self.places = torch.arange(self.length)
        angles = torch.outer(self.places, config.get("rope_theta", 1e4) ** (-torch.arange(0, dim, 2) / dim))
        self.cos, self.sin = (
            angles.cos().repeat(1, 2).bfloat16(),
            torch.cat([-angles.sin(), angles.sin()], 1).bfloat16(),
        )
        self.token, self.pos = torch.zeros(1, dtype=torch.long), torch.zeros(1, dtype=torch.long)

    def norm(self, x: torch.Tensor) -> torch.Tensor:
        return functional.rms_norm(x, self.gain.shape, self.gain, self.eps)

    def feed(self, tokens: torch.Tensor, places: torch.Tensor) -> None:
        """One token at any place, or several from the start. The last one's greedy choice becomes `token`."""
        x, cos, sin, count = self.embed[tokens], self.cos[places, None], self.sin[places, None], len(tokens)
        mask = torch.where(self.places <= self.pos, 0.0, float("-inf")).to(x.dtype).view(1, 1, 1, -1)
        for qkv, out, gate_up, down, cache in self.layers:
            heads = functional.linear(self.norm(x), qkv).view(count, -1, self.dim)
            turned = heads[:, : self.heads + self.kv]
            turned.copy_(torch.addcmul(turned * cos, turned.roll(self.dim // 2, 2), sin))
            cache.index_copy_(2, places, heads[:, self.heads :].view(count, 2, self.kv, -1).permute(1, 2, 0, 3))
            if count == 1:
                queries = heads[:, : self.heads].view(1, self.kv, -1, self.dim)  # a group's queries share one pass
                mixed = functional.scaled_dot_product_attention(queries, cache[:1], cache[1:], mask)
            else:
                parts = heads[None].transpose(1, 2).split([self.heads, self.kv, self.kv], 1)
                mixed = functional.scaled_dot_product_attention(*parts, is_causal=True, enable_gqa=True).transpose(1, 2)
            x = torch.addmm(x, mixed.reshape(count, -1), out.T)
            gate, up = functional.linear(self.norm(x), gate_up).chunk(2, 1)
            x = torch.addmm(x, functional.silu(gate) * up, down.T)
        self.token.copy_(functional.linear(self.norm(x[-1:]), self.embed).argmax(1))

    def step(self) -> None:
        self.feed(self.token, self.pos)
        self.pos += 1


def seconds(work: Callable[[], object], count: int = 1) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(count):
        work()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / count


def time_steps(model: Llama, context: int, tokens: int) -> Iterator[float]:
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):  # libraries set themselves up in the first steps, which a graph cannot hold
        seconds(model.step, 3)
    with torch.cuda.graph(graph, stream=stream):
        model.step()
    for _ in range(_RUNS):
        model.pos.fill_(context)
        yield seconds(graph.replay, tokens)


def time_prompts(model: Llama, context: int) -> Iterator[float]:
    places = model.places[:context]
    return (seconds(lambda: model.feed(places % len(model.embed), places)) for _ in range(_RUNS))


def main(config: str, device: str, context: str, tokens: str) -> None:
    if not torch.cuda.is_available():
        sys.exit(3)
    torch.set_grad_enabled(False)
    torch.cuda.set_device(device)
    with torch.device(device):
        model = Llama(json.loads(config), int(context) + int(tokens))
    times = time_steps(model, int(context), int(tokens)) if int(tokens) else time_prompts(model, int(context))
    print(json.dumps({"us": 1e6 * statistics.median(times), "version": torch.__version__}))


if __name__ == "__main__":
    main(*sys.argv[1:])
