"""llama.cpp as a peer: a checkpoint written as GGUF, and `llama_decode` timed alone, with no sampling and no text."""

from __future__ import annotations

import ctypes
import json
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import gguf
import llama_cpp
import ml_dtypes  # noqa: F401 (lets safetensors read bf16)
import numpy as np
from safetensors.numpy import load_file

ARCHITECTURES = {"llama": gguf.MODEL_ARCH.LLAMA, "granitemoe": gguf.MODEL_ARCH.GRANITE_MOE}


def write_gguf(checkpoint: Path, out: Path) -> None:
    """A checkpoint in F16. Only SmolLM2's vocabulary goes with it, so others take token ids alone."""
    config = json.loads((checkpoint / "config.json").read_text())
    writer = gguf.GGUFWriter(out, config["model_type"])
    _add_vocabulary(writer, checkpoint) if config["model_type"] == "llama" else writer.add_tokenizer_model("none")
    writer.add_vocab_size(config["vocab_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(float(config["rope_theta"]))
    if config["model_type"] == "granitemoe":
        writer.add_expert_count(config["num_local_experts"])
        writer.add_expert_used_count(config["num_experts_per_tok"])
        writer.add_embedding_scale(config["embedding_multiplier"])
        writer.add_attention_scale(config["attention_multiplier"])
        writer.add_residual_scale(config["residual_multiplier"])
        writer.add_logit_scale(config["logits_scaling"])
    for name, tensor in _tensors(checkpoint, config):
        exact = tensor.ndim == 1 or "ffn_gate_inp" in name  # llama.cpp wants norms and routers in F32
        writer.add_tensor(name, tensor.astype(np.float32 if exact else np.float16, order="C"))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _add_vocabulary(writer: gguf.GGUFWriter, checkpoint: Path) -> None:
    stored = json.loads((checkpoint / "tokenizer.json").read_text())
    ids, special = stored["model"]["vocab"], {each["content"] for each in stored["added_tokens"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens := sorted(ids, key=ids.get))
    writer.add_token_types([gguf.TokenType.CONTROL if each in special else gguf.TokenType.NORMAL for each in tokens])
    gguf.SpecialVocab(checkpoint, load_merges=True).add_to_gguf(writer)


def requantise(source: Path, out: Path, kind: str) -> Path:
    """With llama.cpp's own quantiser."""
    llama_cpp.llama_log_set(_silence, ctypes.c_void_p())
    settings = llama_cpp.llama_model_quantize_default_params()
    settings.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
    if llama_cpp.llama_model_quantize(bytes(source), bytes(out), ctypes.byref(settings)):
        raise SystemExit(f"llama.cpp could not write {kind}")
    return out


def _tensors(checkpoint: Path, config: dict) -> Iterator[tuple[str, np.ndarray]]:
    names = gguf.get_tensor_name_map(ARCHITECTURES[config["model_type"]], config["num_hidden_layers"])
    pairs = config["hidden_size"] // config["num_attention_heads"] // 2
    for name, tensor in load_file(checkpoint / "model.safetensors").items():
        if name.endswith(("q_proj.weight", "k_proj.weight")):  # llama.cpp's RoPE pairs neighbouring channels
            tensor = tensor.reshape(-1, 2, pairs, tensor.shape[1]).swapaxes(1, 2).reshape(tensor.shape)
        if name.endswith("input_linear.weight"):
            for part, half in zip(("gate", "up"), np.split(tensor, 2, axis=1), strict=True):
                yield f"blk.{name.split('.')[2]}.ffn_{part}_exps.weight", half
        else:
            yield names.get_name(name, try_suffixes=[".weight"]), tensor


@llama_cpp.llama_log_callback
def _silence(*_: object) -> None:
    pass


class LlamaCpp:
    def __init__(self, model: Path, threads: int) -> None:
        llama_cpp.llama_log_set(_silence, ctypes.c_void_p())
        llama_cpp.llama_backend_init()
        features = llama_cpp.llama_print_system_info().decode()
        if "AVX2 = 1" not in features and "NEON = 1" not in features:
            raise SystemExit(f"this llama.cpp was built without vector code, so it is no fair peer: {features}")
        self._model = llama_cpp.llama_model_load_from_file(bytes(model), llama_cpp.llama_model_default_params())
        settings = llama_cpp.llama_context_default_params()
        settings.n_ctx, settings.n_threads, settings.n_threads_batch = 4096, threads, threads
        self._context = llama_cpp.llama_init_from_model(self._model, settings)
        self._vocab = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(self._model))
        self._start = 0

    def start(self, prompt: Sequence[int]) -> None:
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self._context), True)
        self._start = len(prompt)
        self._feed(prompt)

    def choices(self, prompt: Sequence[int], answer: Sequence[int]) -> Iterator[int]:
        """Its greedy choice in place of each token of an answer."""
        self.start(prompt)
        for token in answer:
            yield int(np.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(self._context, -1), [self._vocab]).argmax())
            self._feed([token])

    def logits(self, ids: Sequence[int]) -> np.ndarray:
        rows = []
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self._context), True)
        for token in ids:
            self._feed([token])
            rows.append(np.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(self._context, -1), [self._vocab]).copy())
        return np.stack(rows)

    def tokenize(self, text: str) -> list[int]:
        data, vocab = text.encode(), llama_cpp.llama_model_get_vocab(self._model)
        ids = (ctypes.c_int32 * (len(data) + 2))()
        return ids[: llama_cpp.llama_tokenize(vocab, data, len(data), ids, len(ids), True, True)]

    def _feed(self, ids: Sequence[int]) -> None:
        array = (ctypes.c_int32 * len(ids))(*ids)
        if llama_cpp.llama_decode(self._context, llama_cpp.llama_batch_get_one(array, len(ids))):
            raise SystemExit("llama_decode failed")

    def decode_speed(self, ids: Sequence[int]) -> float:
        """Tokens a second, from the end of the prompt."""
        llama_cpp.llama_memory_seq_rm(llama_cpp.llama_get_memory(self._context), 0, self._start, -1)
        start = time.perf_counter()
        for token in ids:
            self._feed([token])
        return len(ids) / (time.perf_counter() - start)

    def close(self) -> None:
        llama_cpp.llama_free(self._context)
        llama_cpp.llama_model_free(self._model)
