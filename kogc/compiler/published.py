"""The config that a checkpoint's publisher gave it, wherever that is kept."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from kogc.base.errors import KogcError, printable
from kogc.hub.gguf_file import GgufFile
from kogc.hub.repository import Repository
from kogc.spec.config import Config
from kogc.spec.gguf import METHOD
from kogc.spec.spec import Spec, gguf_family

_EPSILONS = "attention.layer_norm_rms_epsilon", "attention.layer_norm_epsilon"


def config_of(repository: Repository | None, spec: Spec | None = None) -> Config | None:
    """A GGUF file's is read with the names that `spec` has, or else with those of the family that the file names."""
    if repository and (file := repository.gguf()):
        return _from_gguf(file, spec)
    return Config.read(path) if repository and (path := repository.config()) else None


def _from_gguf(file: GgufFile, spec: Spec | None) -> Config:
    metadata, tensors, architecture = file.metadata, file.tensors, str(file.metadata.get("general.architecture"))
    if metadata.get("general.type", "model") != "model":
        raise KogcError(f"{file.path}: this holds no model, but {printable(repr(metadata['general.type']))}")
    if not spec or spec.gguf.architecture != architecture:
        spec = gguf_family(architecture, str(file.path))
    own = {
        key.removeprefix(f"{architecture}."): metadata[key] for key in metadata if key.startswith(f"{architecture}.")
    }
    if not any(key in own for key in _EPSILONS):  # no tensor's shape would show that a default is wrong
        raise KogcError(f"{file.path}: it lacks the key `{architecture}.{_EPSILONS[0]}`; fetch or convert it again")
    _settle_scaling(own)
    unread = {key for key in own if key.startswith("rope.")}

    def find(source: str) -> Any:
        unread.discard(source)
        question, _, name = source.partition(" ")
        if question in ("has", "lacks"):
            return (name in tensors) == (question == "has")
        if not (tensor := tensors.get(name)):
            return own.get(source)
        if question == "values" and tensor.values is None:
            raise KogcError(f"{file.path}: tensor `{name}` must be a short vector in F32")
        return tensor.values if question == "values" else tensor.shape[0]

    values = spec.gguf.values(find) | {"quantization_config": {"quant_method": METHOD}}
    if unread:
        raise KogcError(
            f"{file.path}: kogc would leave out `{printable(min(unread))}`, which changes this model's RoPE"
        )
    values |= {"model_type": spec.model_types[0]} if spec.model_types else {}
    values |= {"eos_token_id": ends} if (ends := metadata["eos_token_ids"]) else {}
    return replace(Config(values), file=str(file.path))


def _settle_scaling(keys: dict[str, Any]) -> None:
    """As llama.cpp has it: a factor with no type is linear, and one of 0 is none."""
    kind, factor = keys.pop("rope.scaling.type", "linear"), keys.pop("rope.scale_linear", 0)
    factor = keys.pop("rope.scaling.factor", factor)
    if kind != "none" and (factor or kind not in ("linear", "yarn")):
        keys |= {"rope.scaling.type": kind, "rope.scaling.factor": factor}
