"""Random small specs: awkward sizes, and sublayers that between them use every op."""

import os

import yaml
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st

WEIGHTS = {
    "embed": "embed [vocab, hidden]",
    "places": "places [slots, hidden]",
    "head": "head [vocab] <- [hidden] + bias",
    "layers.{layer}.{sub}.": {
        "gain": "gain [hidden]",
        "wq": "q [kv, group, dim] <- [hidden] + bias",
        "wq_late": "q_late [group, kv, dim] <- [hidden]",
        "wk, wv": "kv [kv, dim | wide] <- [hidden]",
        "wo": "o [hidden] <- [kv, group, wide]",
        "sinks": "sinks [kv, group]",
        "gate, up": "gate_up [ffn, 1 | 1] <- [hidden] + bias transposed",
        "down": "down [hidden] <- [ffn]",
        "square": "square [hidden'] <- [hidden]",
        "lane_in": "lane_in [lane, ffn] <- [hidden]",
        "lane_out": "lane_out [lane, hidden] <- [ffn]",
        "to_latent": "to_latent [ffn] <- [hidden]",
        "to_rot": "to_rot [dim] <- [hidden]",
        "q_nope, q_rot": "q_both [group, wide | dim] <- [hidden]",
        "uk, uv": "ukv [group, wide | kv] <- [ffn]",
        "router": "router [expert] <- [hidden] + bias",
        "e_in, e_side": "e_in [expert, ffn, 1 | 1] <- [hidden] + bias",
        "e_out": "experts.{expert}.out [expert, hidden] <- [ffn] + bias",
        "e_lanes": "e_lanes [expert, lane, hidden] <- [ffn]",
        "by_token": "by_token [vocab, chosen] of expert",
        "taps": "taps [slots, kv, dim]",
        "mixer": "mixer [lane', lane''] <- [lane, hidden]",
        "latent_out": "latent_out [hidden] <- [group, kv]",
    },
}
STATE = {
    "K": "cache [window, kv, dim]",
    "V": "cache [window, kv, wide]",
    "C": "cache [window, ffn]",
    "R": "cache [window, dim]",
    "Pool": "cache [entry, kv, dim]",
    "Pooled": "cache [entry, kv, wide]",
    "Index": "cache [entry, dim] precise",
    "Fine, Finer": "cache [window, kv, dim] precise",
    "Past": "ring(0) [slots, kv, dim]",
    "Scores": "ring(-inf) [slots, kv, dim]",
    "S": "array(0.1) [kv, group, dim, wide]",
    "Last": "array(0) [hidden]",
    "Mean, Side": "array(1) [ffn]",
}
SUBLAYERS = {
    "attention": [
        "K.append(rope(wk @ h, dim)); V.append(wv @ h)",
        "return wo @ attend(rope(wq @ h, dim), K, V, over=dim)",
    ],
    "sunk": [
        "K.append(rope(rmsnorm(wk @ h, dim), dim)); V.append(wv @ h)",
        "return wo @ attend(rope(rmsnorm(wq_late @ h, dim), dim), K, V, over=dim, sink=sinks)",
    ],
    "latent": [
        "C.append(to_latent @ h); R.append(rope(to_rot @ h, dim))",
        "q = dot(uk, q_nope @ h, wide) | rope(q_rot @ h, dim)",
        "return latent_out @ (uv @ attend(q, C | R, C, over=ffn | dim))",
    ],
    "gated": ["return swiglu(h, gate, up, down)"],
    "clamped": ["g = gate @ h", "return down @ (gelu(g) * clip(up @ h, -1, 1) + (tanh(g) if g > 0 else 0))"],
    "normed": ["g = gate @ h", "return down @ (softmax(g, ffn) * ffn + softplus(g - mean(g, ffn)) ** 0.5)"],
    "lanes": ["return sum(lane_out @ silu(lane_in @ h), lane)"],
    "shared": ["return max(down @ (lane_in @ h), lane) + min(lane_out @ (gate @ h), lane)"],
    "transposed": ["return dot(square, tanh(square @ h), hidden') + (square @ h)[hidden' -> hidden]"],
    "shifted": ["return h[hidden=(index(hidden) + pos - 3) % hidden] * places[slots=min(pos // 2, slots - 1)]"],
    "balanced": [
        "c = exp(tanh(lane_in @ h))",
        "for n in 4: c /= sum(c, lane) + 0.1; c /= sum(c, ffn) + 0.1",
        "return down @ sum(c * (1 + index(lane)), lane)",
    ],
    "routed": [
        "score, e = topk(router @ h, expert -> chosen)",
        "return sum(softmax(score, chosen) * swiglu(h, e_in[e], e_side[e], e_out[e]), chosen) + down @ (gate @ h)",
    ],
    "picked": [
        "_, e = topk(router @ h, expert -> chosen)",
        "f = clip((pos + 2 * index(chosen)) % (expert + 2) - 1, 0, expert - 1)",
        "return max(e_out[expert=f] @ (e_in[e] @ h), chosen) + mean(e_lanes[e] @ (lane_in @ h), (chosen, lane))",
    ],
    "hashed": ["e = by_token[token]", "return sum((router @ h)[e] * (e_out[e] @ (e_in[e] @ h)), chosen)"],
    "delta": [
        "Past.append(wk @ h); v = wv @ h; q = wq @ h",
        "k = softmax(dot(taps, Past, slots), dim)",
        "S *= sigmoid(sinks); S += k * (v - dot(S, k, dim))",
        "return wo @ rmsnorm(dot(S, q, dim), wide)",
    ],
    "recurrent": ["Mean = 0.7 * Mean + 0.3 * (gate @ h)", "return down @ (Mean * (up @ h)) + max(Mean, ffn)"],
    "rotating": [
        "before = 0.5 * Mean; g = gate @ h; turned = 0.6 * Mean - 0.5 * Side + g",
        "Side = 0.5 * Mean + 0.6 * Side; Mean = turned",
        "return down @ (Mean + before)",
    ],
    "delayed": ["before = Last; Last = h", "return swiglu(h + before, gate, up, down) + before"],
    "pooled": [
        "k = wk @ h; K.append(k); V.append(wv @ h); Past.append(k); Scores.append(2 * k)",
        "Pool.append(dot(softmax(Scores, slots), Past, slots), every=ratio); Pooled.append(-(wv @ h), every=ratio)",
        "return wo @ attend(wq @ h, [K, Pool], [V, Pooled], over=dim, sink=sinks if interleaved else null)",
    ],
    "searched": [
        "Pool.append(wk @ h, every=ratio); Pooled.append(wv @ h, every=ratio); Index.append(to_rot @ h, every=ratio)",
        "best = top_rows(sum(tanh(index(group) - 1.5) * relu(dot(Index, q_rot @ h, dim)), group), 3 * chosen)",
        "return wo @ attend(wq @ h, Pool[best], Pooled[best], over=dim)",
    ],
    "precise": [
        "Fine.append(wk @ h); Finer.append(rope(wk @ h, dim))",
        "return dot(wq_late, attend(wq @ h, Fine, Finer, over=dim), (group, kv, dim))",
    ],
    "parallel": ["return down @ silu(gate @ h) + sum(lane_out @ (lane_in @ (h * h)), lane) * 0.1"],
}
# Before each sublayer, where the residual has several streams.
MIXING = [
    "m = exp(tanh(mixer @ rmsnorm(x, (lane, hidden))))[lane'' -> lane]",
    "for n in 2: m /= sum(m, lane); m /= sum(m, lane')",
    "h = dot(m[lane'=0], x, lane); x = dot(m, x, lane)[lane' -> lane]",
]
# What users would write, and splits that no sublayer suits, which ranks must gather again.
SHARDS = [
    [["kv", "group"], "ffn", "vocab"],
    [["lane", "ffn"], ["group", "kv"]],
    ["lane", "vocab", "group"],
    ["hidden"],
    ["expert", "chosen", "ffn"],
    [["kv", "group", "dim"], "wide", ["ffn", "vocab", "hidden"]],
    [],
]
HEADS = [
    "head @ rmsnorm(x, hidden)",
    "5 * tanh(head @ x / 5)",
    "log(softmax(head @ rmsnorm(x, hidden), vocab))",
    "dot(embed, x, hidden)",
]


@st.composite
def specs(draw, last=None):
    """A spec's text, whose layers end in the sublayer `last`, if there is one."""
    sizes = {
        "layers": st.integers(1, 3),
        "vocab": st.integers(2, 90),
        "hidden": st.sampled_from([5, 16, 33, 64, 70, 129, 160]),
        "ffn": st.sampled_from([1, 3, 32, 31, 64, 75, 288]),
        "kv": st.integers(1, 3),
        "group": st.sampled_from([1, 2, 3, 4, 5, 7]),
        "dim": st.sampled_from([2, 6, 16, 20, 48]),
        "wide": st.sampled_from([1, 5, 16, 40]),
        "lane": st.sampled_from([1, 2, 3, 4, 9]),
        "expert": st.sampled_from([3, 4, 11]),
        "chosen": st.integers(1, 3),
        "slots": st.integers(1, 9),
        "window": st.sampled_from([1, 7, 32, 33, 65, 128]),
        "ratio": st.sampled_from([1, 2, 3]),
        "interleaved": st.booleans(),
    }
    chosen = draw(st.lists(st.sampled_from(sorted(SUBLAYERS)), min_size=1, max_size=4, unique=True))
    chosen = [name for name in chosen if name != last] + [last] * bool(last)
    define = "".join(f"def {name}(h, sub):\n" + "".join(f"  {line}\n" for line in SUBLAYERS[name]) for name in chosen)
    streams = draw(st.sampled_from([False, False, True]))
    decode = [f"x = {'repeat(embed[token], lane)' if streams else 'embed[token]'}", "for layer in layers:"]
    for name in chosen:
        decode += [f'  sub = "{name}"', *(f"  {line}" for line in (MIXING if streams else ["h = x"]))]
        decode.append(f"  out_{name}[layer] = {name}(gain * rmsnorm(h, hidden), sub)")
        decode.append(f"  x += {'1 / (2 + index(lane))' if streams else 0.5} * out_{name}[layer]")
        if draw(st.booleans()):
            decode.append(f"  if layer > 0: x -= 0.25 * out_{name}[layer - 1]")
    decode += ["x = mean(x, lane)"] * streams
    decode.append(f"logits = {draw(st.sampled_from(HEADS))}")
    params = {name: draw(size) for name, size in sizes.items()} | {"eps": 0.01, "entry": "context // ratio"}
    formats = {}
    for columns, patterns in {
        "hidden": ["*.e_in", "*.q", "*.square", "head"],
        "ffn": ["*.out", "*.down", "*.ukv"],
    }.items():
        stored = draw(st.sampled_from(["null", '"fp8"', *['"mxfp4"', '"q5_k"'] * (params[columns] % 32 == 0)]))
        formats |= dict.fromkeys(patterns, stored)
    spec = {
        "config": {"rope_theta": 100, "dtype": draw(st.sampled_from(["bfloat16", "float16"]))},
        "params": params,
        "formats": formats,
        "shard": draw(st.sampled_from(SHARDS)),
        "weights": WEIGHTS,
        "state": STATE,
        "define": define,
        "decode": "\n".join(decode),
    }
    return yaml.safe_dump(spec, sort_keys=False, width=200)


def examples(count):
    """Hypothesis's settings, with no shrinking: every attempt would be another compile."""
    count *= int(os.environ.get("KOGC_TEST_SCALE", "1"))
    return settings(
        max_examples=count,
        deadline=None,
        database=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
