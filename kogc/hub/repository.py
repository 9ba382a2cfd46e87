"""Folders of model files, on disk or on the Hugging Face hub."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass
from pathlib import Path

from kogc.base.errors import KogcError, printable
from kogc.base.files import read_json
from kogc.hub import client

_HUB_ID = re.compile(r"(\w[\w.-]{0,95}/\w[\w.-]{0,95})(?:@([\w./-]{1,200}))?", re.ASCII)
_INDEX = "model.safetensors.index.json"
WEIGHT_SUFFIXES = (".safetensors", ".gguf", ".bin", ".pt", ".pth")
TOKENIZER_COMPANIONS = (
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "additional_chat_templates/default.jinja",
    "additional_chat_templates/tool_use.jinja",
)
_TOKENIZERS = ("tokenizer.json", "tiktoken.model")  # in order of preference
_ADAPTER, _ADAPTER_WEIGHTS = "adapter_config.json", ("adapter_model.*", "adapters.safetensors")  # PEFT's, and MLX's


def is_hub_id(text: str) -> bool:
    return bool(_HUB_ID.fullmatch(text)) and not text.endswith((".yaml", ".yml", ".json", ".model", ".safetensors"))


@dataclass(frozen=True)
class Repository:
    """A local folder, or a hub id whose files are fetched when first needed. Cached files need no network."""

    name: str
    local: bool

    @staticmethod
    def named(name: str, what: str = "checkpoint") -> Repository:
        if os.path.isdir(name):
            return Repository(name, True)
        if os.path.isfile(name):
            raise KogcError(f"{printable(name)}: this is a file; give the {what}'s folder")
        if not is_hub_id(name):
            raise KogcError(f"{printable(name)}: no such {what}; give a folder, or a hub id such as `owner/name`")
        return Repository(name, False)

    @property
    def hub_id(self) -> str | None:
        return None if self.local else self.name.partition("@")[0]

    def file(self, name: str) -> Path | None:
        """A file's path, or None if the model has no such file."""
        path = Path(self.name, name) if self.local else self._fetch(name)
        return path if path and os.path.isfile(path) else None

    def cached_commit(self) -> str | None:
        """The hub's commit that its files come from on this machine, if any have been fetched."""
        snapshot = None if self.local else client.cached_snapshot(self.name)
        return snapshot.name if snapshot else None

    def tokenizer(self) -> Path | None:
        """The tokenizer's file, with its companions beside it. They come first, so that it stands for them all."""
        for name in ("config.json", *TOKENIZER_COMPANIONS):
            self.file(name)
        return next(filter(None, map(self.file, _TOKENIZERS)), None)

    def has_weights_here(self) -> bool:
        """Whether the tensors' headers can be read with no download."""
        if self.local:
            return any(Path(self.name).glob("*.safetensors"))
        return bool((config := self.file("config.json")) and _has_weights(config.parent))

    def refuse_adapter(self) -> None:
        """transformers would apply an adapter that lies beside the weights, so they alone are not the model."""
        found = self.file(_ADAPTER)
        folder = Path(self.name) if self.local else (config := self.file("config.json")) and config.parent
        others = (each for name in _ADAPTER_WEIGHTS for each in folder.glob(name)) if folder else iter(())
        if found := found or next(others, None):
            raise KogcError(
                f"{self.name}: this holds an adapter ({found.name}), which kogc does not apply; merge it into the "
                "weights (PEFT's `merge_and_unload`) and save them to another folder. To run the weights as they are, "
                "give a folder with no adapter's files"
            )

    def weights(self) -> Path:
        """The folder, with the safetensors files in it."""
        self.refuse_adapter()
        if self.local:
            return Path(self.name)
        self.file("generation_config.json")  # first, so that weights in the cache stand for it too
        if (config := self.file("config.json")) and _has_weights(config.parent):
            return config.parent
        if single := self.file("model.safetensors"):
            return single.parent
        if not (index := self.file(_INDEX)):
            raise KogcError(f"{self.name}: the hub has no safetensors weights for this model")
        for shard in _shards(index):
            self.file(shard)
        return index.parent

    def _fetch(self, name: str) -> Path | None:
        """Every file comes from one commit, so a later push cannot mix two models."""
        if not (snapshot := client.cached_snapshot(self.name)):
            return client.download(self.name, None, name)
        if os.path.isfile(snapshot / name):
            return snapshot / name
        if client.is_known_absent(snapshot, name):
            return None
        if not _runs_without(snapshot, name):
            return client.download(self.name, snapshot, name)
        return client.download_if_left_out(self.name, snapshot, name)


def _runs_without(snapshot: Path, name: str) -> bool:
    """Whether the cache holds the main files of the part, tokenizer or weights, to which this one would belong."""
    has_tokenizer = any(os.path.isfile(snapshot / each) for each in _TOKENIZERS)
    if name in (*_TOKENIZERS, *TOKENIZER_COMPANIONS):
        return has_tokenizer
    return has_tokenizer and not _has_weights(snapshot) if name == "config.json" else _has_weights(snapshot)


def _has_weights(snapshot: Path) -> bool:
    if os.path.isfile(snapshot / "model.safetensors"):
        return True
    shards = _shards(snapshot / _INDEX) if os.path.isfile(snapshot / _INDEX) else []
    return bool(shards) and all(os.path.isfile(snapshot / shard) for shard in shards)


def _shards(index: Path) -> list[str]:
    listed = read_json(index).get("weight_map")
    names = {str(name) for name in listed.values()} if isinstance(listed, dict) else set()
    return sorted(name for name in names if Path(name).name == name)
