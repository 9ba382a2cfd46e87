"""Experts stored in one tensor for each layer give what they give one by one."""

import re
from itertools import product

import ml_dtypes
import numpy as np
import pytest

import kogc
from tests.support.inputs import REMOVED, copy_case, edit_tensors, logits, read_tensors, refusal, write
from tests.support.paths import CASES

ONE = re.compile(r"(.*\.experts)\.0\.down_proj\.weight")
IDS = [1, 5, 3, 0, 9, 2]


def stack(folder, fused=True, end=""):
    tensors, changes = read_tensors(folder), {}
    for group in [match[1] for name in tensors if (match := ONE.fullmatch(name))]:
        count = sum(name.startswith(group) for name in tensors) // 3
        names = {part: [f"{group}.{e}.{part}_proj.weight" for e in range(count)] for part in ("gate", "up", "down")}
        parts = {part: np.stack([tensors[name] for name in each]) for part, each in names.items()}
        if fused:
            parts["gate_up"] = np.concatenate([parts.pop("gate"), parts.pop("up")], axis=1)
        changes |= {name: REMOVED for each in names.values() for name in each}
        changes |= {f"{group}.{part}_proj{end}": tensor for part, tensor in parts.items()}
    assert changes
    edit_tensors(folder, changes)
    return group


@pytest.mark.parametrize(("name", "way"), [("deepseek_v2", (True, "")), ("qwen3_next", (False, ".weight"))])
@pytest.mark.parametrize("target", ["reference", pytest.param("cpu", marks=pytest.mark.full)])
def test_stacks_give_the_same_logits(name, way, target, tmp_path):
    stack(folder := copy_case(name, tmp_path), *way)
    with kogc.load(folder, target=target, blocks=2) as found, kogc.load(CASES / name, target=target, blocks=2) as apart:
        np.testing.assert_array_equal(found.logits(IDS), apart.logits(IDS))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda tensor: tensor.swapaxes(1, 2), "has shape"),
        (lambda tensor: tensor[:-1], "missing tensor"),
        (lambda tensor: np.concatenate([tensor, tensor]), "more than the model's experts take"),
    ],
)
def test_a_stack_of_another_shape_is_refused(change, cause, tmp_path):
    name = stack(folder := copy_case("deepseek_v2", tmp_path)) + ".down_proj"
    edit_tensors(folder, {name: change(read_tensors(folder)[name])})
    assert cause in refusal(folder)


def test_stacks_under_the_names_of_transformers_5(tmp_path):
    folder = copy_case("granite_moe", tmp_path)
    ends = {
        "input_linear": "experts.gate_up_proj",
        "output_linear": "experts.down_proj",
        "router.layer": "router.weight",
    }
    tensors = read_tensors(folder)
    renamed = {name: name.replace(f"{old}.weight", new) for old, new in ends.items() for name in tensors if old in name}
    edit_tensors(folder, dict.fromkeys(renamed, REMOVED) | {new: tensors[old] for old, new in renamed.items()})
    np.testing.assert_array_equal(logits(folder), logits(CASES / "granite_moe"))


def fp8_experts(folder, rows, is_stacked):
    random, tensors = np.random.default_rng(0), {"embed": np.eye(8, 130, dtype=np.float32)}
    codes = random.standard_normal((2, 2, rows, 130)).astype(ml_dtypes.float8_e4m3fn)
    scales = random.uniform(1, 2, (2, 2, -(-rows // 128), 2)).astype(np.float32)
    for end, values in (("", codes), ("_scale_inv", scales)):
        if is_stacked:
            tensors[f"experts.gate_up_proj{end}"] = values.reshape(2, -1, values.shape[-1])
            continue
        for expert, (run, part) in product(range(2), enumerate(("gate", "up"))):
            tensors[f"experts.{expert}.{part}_proj.weight{end}"] = values[expert, run]
    spec = f"""
        checkpoint: .
        params: {{vocab: 8, hidden: 130, expert: 2, rows: {rows}, rest: rows - vocab}}
        weights:
          embed: embed [vocab, hidden]
          gate, up: experts.{{expert}}.{{gate,up}}_proj [expert, rows] <- [hidden]
        decode: |
          logits = sum(gate @ embed[token] - 2 * (up @ embed[token]), expert)[rows -> rest | vocab][1]
    """
    path = write(folder / "spec.yaml", spec)
    edit_tensors(folder, tensors)
    return path


def test_fp8_stacks_are_read_where_gate_and_up_share_no_block(tmp_path):
    stacked, apart = (fp8_experts(tmp_path / str(each), 256, each) for each in (True, False))
    np.testing.assert_array_equal(logits(stacked), logits(apart))
    assert "may share a block of scales" in refusal(fp8_experts(tmp_path / "uneven", 96, True))
