"""`--quantize`: which matrices it rounds, how well, and that everything that stores options keeps it."""

import json

import numpy as np
import pytest

import kogc
from kogc.compiler.model import resolve, with_quantize
from kogc.formats import SCALED
from kogc.formats.rounding import ROUNDED_TO, rounded
from kogc.tools.check.cost import cost_of
from tests.support.accuracy import TOLERANCES, assert_close
from tests.support.inputs import cli, cli_refusal, logits, refusal, write
from tests.support.paths import CASES

SIZES = "vocab: 96, hidden: 64, layers: 1, kv: 1, group: 2, dim: 32, ffn: 160"
IDS = [1, 5, 3, 0, 9, 2]


@pytest.fixture
def spec(tmp_path):
    return write(tmp_path / "small.yaml", f"extends: llama-3.2-1b\ncheckpoint: random\nparams: {{{SIZES}}}\n")


@pytest.mark.parametrize(("quantize", "error"), [("int8", 0.007), ("int4", 0.09), ("fp8", 0.03)])
def test_rounding_loses_what_so_few_bits_must(quantize, error):
    """Gaussian weights' relative error. Rows differ in size, and some are zeros, or all of one sign."""
    matrix = np.random.default_rng(0).standard_normal((40, 352), np.float32) * np.logspace(-8, 3, 40)[:, None]
    matrix[0], matrix[1] = 0, abs(matrix[1])
    facts = SCALED[ROUNDED_TO[quantize][0]]
    gaps = np.linalg.norm(facts.values(*rounded(matrix.astype(np.float32), facts)) - matrix, axis=1)
    assert gaps[0] == 0
    assert error / 2 < np.mean(gaps[1:] / np.linalg.norm(matrix[1:], axis=1)) < error


def formats_of(model, quantize):
    model = with_quantize(resolve(model, weights=False), quantize)
    return {weight.name: each for weight, each in zip(model.graph.weights, model.weight_formats({}), strict=True)}


def test_routers_tables_and_quantised_matrices_stay_as_they_are():
    before, after = (formats_of("gpt-oss-20b", each) for each in (None, "int4"))
    changed = {name: found for name, found in after.items() if found != before[name]}
    assert changed == dict.fromkeys(("wq", "wk", "wv", "wo"), "zp4_g64") | {"lm_head": "zp8_g128"}


def test_a_matrix_that_is_used_along_its_rows_is_not_widened():
    formats = formats_of("deepseek-v2-lite", "int8")
    assert {name for name, found in formats.items() if found == "bf16"} >= {"router", "W_UK", "W_UV"}
    assert formats["W_O"] == "zp8_g128"


@pytest.mark.parametrize("case", ["gpt_oss", "deepseek_v2", "qwen3_next"])
def test_a_checkpoint_s_logits_move_a_little(case):
    exact, found = (logits(CASES / case, IDS[:1], quantize=each) for each in (None, "int8"))
    assert 0 < np.linalg.norm(found - exact) / np.linalg.norm(exact) < 0.05


def test_the_kernel_runs_the_rounded_model_and_check_says_what_that_costs(spec, tmp_path):
    options = "--target", "cpu", "--blocks", 2, "--quantize", "int4"
    report = json.loads(cli("check", spec, *options, "--json").stdout)
    assert report["passed"] and 0.001 < report["kl_divergence"] < 0.2 and 0.3 < report["top1_agreement"] < 1
    assert "KL divergence" in cli("check", spec, *options).stdout

    built = json.loads(cli("compile", spec, *options, "-o", folder := tmp_path / "out", "--json").stdout)
    plain = json.loads(cli("explain", spec, "--target", "h100", "--json").stdout)
    assert built["weight_bytes_per_token"] < 0.45 * plain["weight_bytes_per_token"]
    with kogc.load(folder, prebuilt=True) as engine:
        assert_close(engine.logits(IDS), logits(spec, IDS, quantize="int4"), TOLERANCES["cpu"])
    assert "was compiled with --quantize int4" in refusal(folder, quantize="int8")


def test_kernels_yaml_takes_it(spec, tmp_path):
    write(tmp_path / "kernels.yaml", f"kernels: {{small: {{model: {spec.name}, target: h100, quantize: int8}}}}")
    assert cli("regen", tmp_path).exit_code == 0
    assert json.loads((tmp_path / "small" / "manifest.json").read_text())["quantize"] == "int8"
    write(tmp_path / "kernels.yaml", f"kernels: {{small: {{model: {spec.name}, target: h100, quantize: int3}}}}")
    assert "quantize must be int8, int4, fp8" in cli_refusal("regen", tmp_path)


def test_the_cost_is_in_nats_from_the_exact_odds():
    exact, found = np.log([[0.5, 0.25, 0.25], [0.1, 0.2, 0.7]]), np.log([[0.25, 0.5, 0.25], [0.1, 0.2, 0.7]]) + 3
    assert cost_of(found, exact) == pytest.approx((np.log(2) / 8, 0.5))
