"""GGUF files as models: their blocks, each family's names, the ways to name one, and those that are refused."""

import math
import shutil
import struct

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

import kogc
from kogc.checkpoint.layouts import gguf as layout
from kogc.hub.gguf_file import GgufFile
from tests.support.accuracy import TOLERANCES, assert_close, golden
from tests.support.gguf_files import converted, read_case, write_case, write_gguf
from tests.support.inputs import REMOVED, cli, cli_refusal, copy_case, edit_tensors, logits, refusal, write
from tests.support.paths import CASES

# Where a block has its 16-bit scales.
SCALES = {"Q8_0": [0], "Q5_0": [0], "Q5_1": [0, 2], "Q4_0": [0], "Q4_1": [0, 2], "Q4_K": [0, 2], "Q5_K": [0, 2]}
SCALES |= {"Q6_K": [208], "MXFP4": [], "F16": [0], "BF16": [0]}
UP = "blk.0.ffn_up.weight"


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return write_case(tmp_path_factory.mktemp("gguf") / "tiny.gguf")


def random_blocks(kind, *shape):
    columns, size = gguf.GGML_QUANT_SIZES[Type[kind]]
    blocks = np.random.default_rng(0).integers(0, 256, (math.prod(shape) // columns, size), np.uint8)
    for place in SCALES.get(kind, ()):
        blocks[:, place + 1] &= 0xBF  # the exponent's highest bit
    if kind == "MXFP4":
        blocks[:, 0] %= 250
    return blocks.reshape(*shape[:-1], -1), Type[kind]


@pytest.mark.parametrize("kind", SCALES)
def test_blocks_have_the_values_that_the_gguf_package_gives(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(layout, "_COLUMNS_AT_ONCE", 1280)
    stack = random_blocks(kind, 3, 7, 768)
    header = layout.gguf_headers(GgufFile(write_gguf(tmp_path / "a.gguf", {}, {"stack": stack})))["stack"]
    expected = gguf.quants.dequantize(*stack).reshape(21, 768)
    for first, count in ((0, 21), (14, 7)):
        found = header.reader(first, count).values() if header.reader else header.rows(first, count, 21)
        np.testing.assert_array_equal(found.astype(np.float32), expected[first : first + count])


@pytest.mark.parametrize(
    ("case", "length", "unsaid"),
    [
        ("llama", None, None),
        ("qwen2", 37, None),  # a file has no key for its window
        ("qwen3", None, None),
        ("granite_moe", None, None),
        ("gpt_oss", None, "extends: gpt-oss\nparams: {limit: 1.0}"),
        ("qwen3_moe", None, "extends: qwen3-moe\nparams: {sparse: layer > 0}\ngguf: {config: {norm_topk_prob: false}}"),
    ],
)
def test_a_family_has_its_golden_logits(tmp_path, case, length, unsaid):
    """A spec adds what is `unsaid`: the settings that no published model has, and so no file either."""
    file, (tokens, expected) = write_case(tmp_path / "a.gguf", case), golden(CASES / case)
    model = write(tmp_path / "a.yaml", f"kogc: 1\ncheckpoint: a.gguf\n{unsaid}") if unsaid else file
    assert_close(logits(model, tokens[:length]), expected[:length], TOLERANCES["reference"])


@pytest.mark.parametrize(
    ("keys", "factor"),
    [
        ({}, 1),
        ({"scaling.factor": 2.0}, 2),
        ({"scale_linear": 4.0}, 4),
        ({"scaling.type": "none", "scaling.factor": 2.0}, 1),
        ({"scaling.type": "linear", "scaling.factor": 0.0}, 1),
    ],
)
def test_llama_with_its_own_head_and_no_table_of_frequencies(tmp_path, keys, factor):
    head = read_case("llama")[1]["model.embed_tokens.weight"][::-1].astype(np.float32)
    rope = {"rope_type": "linear", "factor": factor, "rope_theta": 5000.0}
    edit_tensors(
        twin := copy_case("llama", tmp_path, rope_parameters=rope, tie_word_embeddings=False), {"lm_head.weight": head}
    )
    keys = {f"llama.rope.{key}": value for key, value in keys.items()}
    file = write_case(tmp_path / "a.gguf", keys=keys, tensors={"rope_freqs.weight": REMOVED, "output.weight": head})
    assert_close(logits(file), logits(twin), TOLERANCES["reference"])


def test_qwen3_moe_as_published_normalises_its_chosen_experts(tmp_path):
    config, tensors = read_case("qwen3_moe")
    experts = {name.replace("layers.1", "layers.0"): each for name, each in tensors.items() if "1.mlp" in name}
    tensors = {name: each for name, each in tensors.items() if "0.mlp" not in name} | experts
    twin = copy_case("qwen3_moe", tmp_path, mlp_only_layers=[], norm_topk_prob=True, quantization_config=REMOVED)
    (twin / "model.safetensors").unlink()
    edit_tensors(twin, tensors)
    file = write_gguf(tmp_path / "a.gguf", *converted(config, tensors))
    assert_close(logits(file), logits(twin), TOLERANCES["reference"])


def test_a_folder_stands_for_its_only_model(tmp_path, llama):
    shutil.copy(llama, tmp_path / "a-Q8_0.gguf")
    projector = write_gguf(tmp_path / "mmproj-F16.gguf", {"general.architecture": "clip", "general.type": "mmproj"})
    np.testing.assert_array_equal(logits(tmp_path), logits(llama))
    assert "this holds no model, but 'mmproj'" in refusal(projector)
    shutil.copy(llama, tmp_path / "a-Q4_0.gguf")
    assert "name one of its GGUF files: a-Q4_0.gguf, a-Q8_0.gguf" in refusal(tmp_path)


def test_shards(tmp_path, llama):
    write_case(tmp_path / "a.gguf", split_max_tensors=13)
    first, second, _ = sorted(tmp_path.iterdir())
    for name in (first, tmp_path):
        np.testing.assert_array_equal(logits(name), logits(llama))
    assert "this is a later shard; name the first" in refusal(second)
    second.unlink()
    assert f"{second}: this shard is missing" in refusal(first)


def test_a_file_as_a_specs_checkpoint(tmp_path, llama):
    np.testing.assert_array_equal(logits("llama", checkpoint=llama), logits(llama))
    assert "this checkpoint is not the spec's model" in refusal("smollm2-135m", checkpoint=llama)
    assert "but this spec is for qwen3" in refusal("qwen3", checkpoint=llama)
    text = "kogc: 1\nextends: gpt-oss\nconfig: {swiglu_limit: 7.0, quantization_config: {quant_method: mxfp4}}"
    file = write_case(tmp_path / "a.gguf", "gpt_oss")
    np.testing.assert_array_equal(logits(write(tmp_path / "a.yaml", text), checkpoint=file), logits(file))


def test_a_file_that_changes_is_read_again(tmp_path, llama):
    before = logits(shutil.copy(llama, tmp_path / "a.gguf"))
    assert not np.allclose(logits(write_case(tmp_path / "a.gguf", keys={"llama.rope.freq_base": 50.0})), before)


def test_an_unwritable_cache_is_no_obstacle(tmp_path, monkeypatch, llama):
    arguments = "run", llama, "--target", "reference", "--prompt", "hi", "--max-tokens", 3, "--temperature", 0
    expected = cli(*arguments).stdout
    monkeypatch.setenv("KOGC_CACHE_DIR", str(write(tmp_path / "file", "") / "cache"))
    assert (result := cli(*arguments)).exit_code == 0
    assert result.stdout == expected


def test_commands_that_need_the_original(llama):
    for model in (llama, llama.parent, "owner/name:Q4_0"):
        assert "`init` cannot start from GGUF" in cli_refusal("init", model)
    assert "takes no GGUF file" in cli_refusal("check", llama, "--against", "transformers")


@pytest.mark.full
def test_a_compiled_folder_and_a_drafter(tmp_path, llama):
    assert cli("explain", llama, "--target", "cpu").exit_code == 0
    out = tmp_path / "out"
    assert cli("compile", llama, "--target", "cpu", "-o", out).exit_code == 0
    asked = "--prompt", "hi", "--max-tokens", 12, "--temperature", 0
    assert (expected := cli("run", llama, *asked).stdout).strip()
    assert cli("run", out, "--checkpoint", llama, *asked).stdout == expected
    assert cli("run", llama, "--draft", write_case(tmp_path / "b.gguf", "qwen3"), *asked).stdout == expected
    shutil.copy(llama, out)
    assert cli("run", out, *asked).stdout == expected


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"keys": {"general.architecture": "mamba"}}, "unknown GGUF architecture 'mamba'; kogc has names for gpt-oss"),
        ({"keys": {"general.type": "adapter"}}, "this holds no model, but 'adapter'"),
        ({"keys": {"llama.rope.dimension_count": 10}}, "partial RoPE"),
        ({"keys": {"llama.rope.scaling.attn_factor": 2.0}}, "would leave out `rope.scaling.attn_factor`"),
        ({"keys": {"llama.rope.scaling.type": "other", "llama.rope.scaling.factor": 2.0}}, "unknown RoPE scaling"),
        ({"keys": {"llama.attention.causal": False}}, "kogc decodes causal models"),
        ({"keys": {"llama.attention.layer_norm_rms_epsilon": REMOVED}}, "it lacks the key `llama.attention.layer_norm"),
        ({"keys": {"llama.block_count": 1}}, "unused tensor `blk.1."),
        ({"tensors": {UP: REMOVED}}, f"missing tensor `{UP}`"),
        ({"tensors": {UP: random_blocks("IQ4_NL", 101, 64)}}, "GGUF's IQ4_NL; kogc reads"),
        ({"tensors": {UP: random_blocks("Q2_K", 101, 256)}}, "GGUF's Q2_K; kogc reads"),
        ({"tensors": {UP: random_blocks("Q8_0", 101, 64)}}, "has shape [101, 64]"),
        ({"tensors": {UP: np.full((101, 72), np.inf, np.float16)}}, "holds NaN or infinity"),
        ({"tensors": {"rope_freqs.weight": np.ones(10, np.float16)}}, "must be a short vector in F32"),
        ({"endianess": gguf.GGUFEndian.BIG}, "is big-endian"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(tmp_path, changes, cause):
    assert cause in refusal(write_case(tmp_path / "a.gguf", **changes))


@pytest.mark.parametrize(
    ("after", "skip", "damage", "cause"),
    [
        ("", 0, b"<htm", "this is not a GGUF file"),
        ("GGUF", 0, struct.pack("<I", 9), "version 9"),
        ("GGUF", 4, struct.pack("<Q", 2**60), "its header has over"),
        ("GGUF", 12, struct.pack("<Q", 2**60), "truncated or damaged"),
        ("tokenizer.ggml.scores", 8, struct.pack("<Q", 2**60), "its header has over"),
        ("tokenizer.ggml.tokens", 16, struct.pack("<Q", 2**60), "it ends too soon"),
        (UP, 20, struct.pack("<I", 999), "a tensor has an unknown type"),
        (UP, 20, struct.pack("<I", Type.F32), "out of place"),
        (UP, 24, struct.pack("<Q", 0), "out of place"),
    ],
)
def test_a_damaged_header_is_refused(tmp_path, llama, after, skip, damage, cause):
    data = llama.read_bytes()
    place = data.index(after.encode()) + len(after) + skip
    (tmp_path / "a.gguf").write_bytes(data[:place] + damage + data[place + len(damage) :])
    assert cause in refusal(tmp_path / "a.gguf")


@pytest.mark.parametrize("length", [0, 4, 7, 30, 1500, 5000, -40])
def test_a_cut_file_is_refused(tmp_path, llama, length):
    (tmp_path / "a.gguf").write_bytes(llama.read_bytes()[:length])
    with pytest.raises(kogc.KogcError, match="fetch it again"):
        logits(tmp_path / "a.gguf")
