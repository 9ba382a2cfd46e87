"""Checkpoints and configs as published, and as damaged."""

import numpy as np
import pytest
from safetensors.numpy import save_file

import kogc
from tests.support.inputs import (
    REMOVED,
    copy_case,
    edit_json,
    edit_tensors,
    line_of,
    logits,
    read_tensors,
    refusal,
    write,
)
from tests.support.paths import CASES

EMBED, HEAD, UP = "model.embed_tokens.weight", "lm_head.weight", "model.layers.1.mlp.up_proj.weight"
INDEX, SHARD = "model.safetensors.index.json", "model-00003-of-00005.safetensors"
COMMIT = "c0ffee" + "0" * 34


@pytest.fixture
def folder(tmp_path):
    return copy_case("llama", tmp_path)


def test_a_missing_tensor_is_named_with_the_nearest_stray(folder):
    edit_tensors(folder, {UP: REMOVED, UP.replace("up_proj", "upproj"): read_tensors(folder)[UP]})
    message = refusal(folder)
    assert message.startswith(f"{folder}: missing tensor `{UP}`, for `up` (llama.yaml:")
    assert message.endswith("did you mean `model.layers.1.mlp.upproj.weight`?")


def test_an_unused_tensor_is_refused_unless_ignored(folder):
    file = edit_tensors(folder, {"draft.2.weight": np.ones(3, np.float32)})
    assert refusal(folder).startswith(f"{file}: unused tensor `draft.2.weight`")
    spec = write(folder / "spec.yaml", "extends: llama\ncheckpoint: .\nignore: ['draft.{layers}.*']")
    np.testing.assert_array_equal(logits(spec), logits(CASES / "llama"))


@pytest.mark.parametrize("change", [{"attention_bias": False}, {"num_hidden_layers": 1}])
def test_a_config_that_leaves_tensors_out_is_refused(tmp_path, change):
    assert "unused tensor `model.layers." in refusal(copy_case("llama", tmp_path, **change))


@pytest.mark.parametrize("shape", [(100, 72), (72, 101), (101 * 72,), (0, 72)])
def test_a_misshapen_tensor(folder, shape):
    file = edit_tensors(folder, {UP: np.zeros(shape, np.float32)})
    assert (message := refusal(folder)).startswith(f"{file}: tensor `{UP}` has shape {list(shape)}")
    assert message.endswith("needs [101, 72]")


def test_a_quantised_tensor_that_the_config_does_not_announce(folder):
    file = edit_tensors(folder, {UP: np.zeros((101, 72), np.int8)})
    assert refusal(folder).startswith(f"{file}: tensor `{UP}` is I8, an unknown format, or codes with no scales")


@pytest.mark.parametrize("length", [0, 5, 100, -1])
def test_a_truncated_file(folder, length):
    (file := folder / "model.safetensors").write_bytes(file.read_bytes()[:length])
    assert refusal(folder).startswith(f"{file}: truncated")


def test_a_clone_made_without_git_lfs(folder):
    file = write(folder / "model.safetensors", "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n")
    assert refusal(folder).startswith(f"{file}: this is a Git LFS pointer")


def test_weights_in_another_container(folder):
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    assert "no .safetensors file (kogc does not read pytorch_model.bin)" in refusal(folder)
    assert "name a folder" in refusal(folder / "pytorch_model.bin")


def test_a_missing_shard_or_index(tmp_path):
    folder = copy_case("qwen2", tmp_path)
    (folder / SHARD).unlink()
    assert refusal(folder).startswith(f"{folder / SHARD}: this shard is missing")
    (folder / INDEX).unlink()
    assert f"no {INDEX}" in refusal(folder)


@pytest.mark.parametrize("shards_remain", [True, False])
def test_a_whole_file_wins_over_the_index_of_an_earlier_save(folder, shards_remain):
    old = {name: np.ascontiguousarray(tensor[::-1]) for name, tensor in read_tensors(folder).items()}
    edit_json(folder / INDEX, weight_map=dict.fromkeys(old, SHARD))
    if shards_remain:
        save_file(old, folder / SHARD)
    np.testing.assert_array_equal(logits(folder), logits(CASES / "llama"))


def test_an_index_may_list_the_usual_file_among_others(folder):
    save_file({UP: read_tensors(folder)[UP]}, folder / SHARD)
    edit_tensors(folder, {UP: REMOVED})
    edit_json(folder / INDEX, weight_map=dict.fromkeys(read_tensors(folder), "model.safetensors") | {UP: SHARD})
    np.testing.assert_array_equal(logits(folder), logits(CASES / "llama"))


@pytest.mark.parametrize("weight_map", [None, {EMBED: 3}, {EMBED: "../other.safetensors"}])
def test_an_index_must_name_files_in_its_own_folder(folder, weight_map):
    index = edit_json(folder / INDEX, weight_map=weight_map)
    assert refusal(folder).startswith(f"{index}: `weight_map` must map")


@pytest.mark.parametrize("stored", [[EMBED], [HEAD], [EMBED, HEAD]])
def test_tied_embeddings_may_be_stored_under_either_name_or_both(folder, stored):
    edit_tensors(folder, {EMBED: REMOVED} | dict.fromkeys(stored, read_tensors(folder)[EMBED]))
    golden = np.load(folder / "golden.npz")
    np.testing.assert_allclose(logits(folder, golden["tokens"]), golden["logits"], atol=1e-4)


def test_untied_embeddings_need_their_own_head(tmp_path):
    assert f"missing tensor `{HEAD}`" in refusal(copy_case("llama", tmp_path, tie_word_embeddings=False))


def rope(**settings):
    return {"rope_theta": 1e4, **settings}


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("model_type", "lama", "unknown `model_type` 'lama'; did you mean `llama`?"),
        ("model_type", ["llama"], "unknown `model_type`"),
        ("hidden_act", "gelu_new", "unknown activation 'gelu_new'"),
        ("rope_parameters", rope(rope_type="axial"), "unknown RoPE scaling 'axial'"),
        ("rope_parameters", rope(type="longrope"), "no key `short_factor`"),
        ("rope_parameters", {"full_attention": rope()}, "for each type of layer"),
        ("rope_parameters", rope(factor=2.0), "no `rope_type`"),
        ("rope_parameters", rope(rope_type="llama3", factor=2.0), "no key `low_freq_factor`"),
        ("rope_parameters", rope(rope_type="linear", factor=0.0), "factor must be above 0"),
        ("rope_parameters", rope(rope_theta=-1.0), "theta must be above 0"),
        ("rope_parameters", "linear", "needs a mapping"),
        ("rope_scaling", {"rope_type": "yarn", "factor": 4.0}, "contradicts"),
        ("partial_rotary_factor", 0.5, "a partial RoPE"),
        ("quantization_config", {"quant_method": "awq", "bits": 3}, "AWQ whose `bits` are 3"),
        ("quantization_config", {"load_in_8bit": True}, "unknown quantisation"),
        ("is_causal", False, "causal models"),
        ("transformers_weights", "tuned.safetensors", "rename the file"),
        ("hidden_size", "72", "expected an axis"),
        ("hidden_size", None, "expected an axis"),
        ("intermediate_size", 0, "has size 0"),
        ("num_hidden_layers", -2, "a loop of -2 rounds"),
        ("num_hidden_layers", 10**9, "limit"),
        ("num_key_value_heads", 0, "division by zero"),
        ("head_dim", 21, "`require` refuses"),
        ("rms_norm_eps", "1e-5", "expected a number, but this is the text '1e-5'"),
        ("rms_norm_eps", float("nan"), "expected a number"),
        ("tie_word_embeddings", "false", "expected true or false"),
        ("max_position_embeddings", 0, "whole number"),
        ("eos_token_id", "</s>", "must be a token id"),
    ],
)
def test_a_faulty_setting_is_placed_in_the_config(tmp_path, key, value, cause):
    folder = copy_case("llama", tmp_path, **{key: value})
    message = refusal(folder).splitlines()[0]
    assert message.startswith(line_of(folder / "config.json", f'"{key}"')), message
    assert cause in message


def test_an_unknown_layer_type(tmp_path):
    folder = copy_case("qwen3", tmp_path, layer_types=["full_attention", "linear_attention"])
    assert (message := refusal(folder)).startswith(line_of(folder / "config.json", "layer_types"))
    assert "unknown layer type 'linear_attention'" in message


def test_a_spec_with_its_own_require_still_refuses_an_unknown_activation(tmp_path):
    spec = write(tmp_path / "spec.yaml", "extends: llama\nrequire: hidden > 1")
    assert "unknown activation" in refusal(spec, checkpoint=copy_case("llama", tmp_path, hidden_act="relu"))


@pytest.mark.parametrize(("name", "key"), [("llama", "model_type"), ("laneformer", "rope_theta")])
def test_a_missing_setting_with_no_known_default(tmp_path, name, key):
    folder = copy_case(name, tmp_path, **{key: REMOVED})
    assert (message := refusal(folder)).startswith(f"{folder / 'config.json'}:1:1: the config has no")
    assert f"`{key}`" in message


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{\n"a": 1\n"b": 2}', "3:1: invalid JSON"),
        ('{\n"a": 1,\n"a": 2}', "3:1: duplicate key `a`"),
        ("[]", "1:1: expected a JSON object"),
        pytest.param('{\n"a":' + "[" * 99 + "]" * 99 + "}", "2:1: `a` nests past the limit", id="deep"),
        pytest.param("[" * 99_999, " invalid JSON", id="deeper"),
    ],
)
def test_a_config_that_cannot_be_read(folder, text, cause):
    config = write(folder / "config.json", text)
    assert refusal(folder).startswith(f"{config}:{cause}")


def test_both_spellings_of_rope_settings_agree(tmp_path):
    old = {"rope_parameters": REMOVED, "rope_theta": 10000, "rope_scaling": {"type": "linear", "factor": 2}}
    np.testing.assert_array_equal(logits(copy_case("qwen2", tmp_path, **old)), logits(CASES / "qwen2"))


def test_a_shipped_spec_refuses_another_model():
    assert "so this checkpoint is not the spec's model" in refusal("smollm2-135m", checkpoint=CASES / "llama")
    assert "this spec is for llama" in refusal("llama", checkpoint=CASES / "qwen3")


def test_random_weights_that_no_memory_could_hold(tmp_path):
    folder = copy_case("llama", tmp_path, hidden_size=2**17, intermediate_size=2**18, num_hidden_layers=100)
    assert "GB, but this machine has" in refusal(folder, checkpoint="random")


def test_eos_ids_come_from_both_configs(folder):
    edit_json(folder / "generation_config.json", eos_token_id=[7, 9])
    with kogc.load(folder, target="reference") as engine:
        assert engine.eos_tokens == {2, 7, 9}


@pytest.mark.parametrize("name", ["adapter_config.json", "adapter_model.safetensors", "adapter_model.bin"])
def test_weights_are_never_run_without_the_adapter_beside_them(folder, name):
    write(folder / name, "{}")
    cause = f"holds an adapter ({name}), which kogc does not apply; merge it"
    assert cause in refusal(folder)
    assert cause in refusal(folder / "config.json")
    assert cause in refusal(CASES / "llama", checkpoint=folder)
    (folder / "config.json").unlink()
    assert cause in refusal(folder)
