"""Folders of model files, on disk or on the Hugging Face hub."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from kogc.base.errors import KogcError, printable
from kogc.base.files import QUANTISATION_FILES, read_json
from kogc.hub import client
from kogc.hub.gguf_file import SHARD, GgufFile, shard_names

_HUB_ID = re.compile(r"(\w[\w.-]{0,95}/\w[\w.-]{0,95})(?::[\w.-]{1,200})?(?:@([\w./-]{1,200}))?", re.ASCII)
_QUANT = re.compile(r"(?:^|[-._/])((?:ud-)?(?:[it]?q\d|bf16|fp?16|fp?32|(?:mx|nv)fp4)\w*)$")  # ends a file's name
_FILE_ENDINGS = ".yaml", ".yml", ".json", ".model", ".safetensors", ".gguf"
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
GGUF_ADVICE = "for a GGUF file, add its quantisation, as in `owner/name:Q4_K_M`"
_TOKENIZERS = ("tokenizer.json", "tiktoken.model")  # in order of preference
_ADAPTER, _ADAPTER_WEIGHTS = "adapter_config.json", ("adapter_model.*", "adapters.safetensors")  # PEFT's, and MLX's


def is_hub_id(text: str) -> bool:
    return bool(_HUB_ID.fullmatch(text)) and not text.partition(":")[0].endswith(_FILE_ENDINGS)


@dataclass(frozen=True)
class Repository:
    """A local folder, or a hub id whose files are fetched when first needed. Cached files need no network."""

    name: str
    local: bool

    @staticmethod
    def named(name: str, what: str = "checkpoint") -> Repository:
        if is_gguf(name):
            return GgufRepository(name, True)
        if os.path.isdir(name):
            return Repository(name, True)
        if os.path.isfile(name):
            raise KogcError(f"{printable(name)}: this is a file; give the {what}'s folder")
        if not is_hub_id(name):
            raise KogcError(f"{printable(name)}: no such {what}; give a folder, or a hub id such as `owner/name`")
        return (GgufRepository if ":" in name else Repository)(name, False)

    @property
    def hub_id(self) -> str | None:
        return None if self.local else self.name.partition("@")[0]

    def file(self, name: str) -> Path | None:
        """A file's path, or None if the model has no such file."""
        path = Path(self.name, name) if self.local else self._fetch(name)
        return path if path and os.path.isfile(path) else None

    def config(self) -> Path | None:
        """config.json. Any files of a quantiser's come with it, so a cached one costs no request."""
        is_new = not self.local and not (
            (snapshot := client.cached_snapshot(self.name)) and (snapshot / "config.json").is_file()
        )
        if (found := self.file("config.json")) and is_new:
            for name in QUANTISATION_FILES:
                self.file(name)
        return found

    def gguf(self) -> GgufFile | None:
        return None

    def cached_commit(self) -> str | None:
        """The hub's commit that its files come from on this machine, if any have been fetched."""
        snapshot = None if self.local else client.cached_snapshot(self.name)
        return snapshot.name if snapshot else None

    def tokenizer(self) -> Path | None:
        """The tokenizer's file, with its companions beside it. They come first, so that it stands for them all."""
        self.config()
        for name in TOKENIZER_COMPANIONS:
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
            raise KogcError(f"{self.name}: the hub has no safetensors weights for this model; {GGUF_ADVICE}")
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


class GgufRepository(Repository):
    """One GGUF file, which is the whole checkpoint: by its path, as the only one in a folder, or as `ID:QUANT`."""

    def file(self, name: str) -> Path | None:
        return None

    def config(self) -> Path | None:
        return None

    def gguf(self) -> GgufFile:
        return self._file

    def cached_commit(self) -> str | None:
        return None if self.local else self._holder.cached_commit()

    def tokenizer(self) -> Path:
        return self._file.path

    def has_weights_here(self) -> bool:
        return True  # its config took the whole file

    def weights(self) -> Path:
        return self._file.path

    @property
    def _holder(self) -> Repository:
        return Repository(re.sub(r":[^@]*", "", self.name), False)

    @functools.cached_property
    def _file(self) -> GgufFile:
        if self.local and os.path.isfile(self.name):
            return GgufFile(Path(self.name))
        if self.local:
            if len(files := _models(path.name for path in Path(self.name).iterdir())) != 1:
                raise KogcError(
                    f"{self.name}: name one of its GGUF files: {printable(', '.join(files)) or 'none is a model'}"
                )
            return GgufFile(Path(self.name, files[0]))
        quant, holder = self.name.partition(":")[2].partition("@")[0], self._holder.name
        snapshot = client.cached_snapshot(holder)
        cached = _models(str(path.relative_to(snapshot)) for path in snapshot.rglob("*.gguf")) if snapshot else []
        if len(names := _of_quant(cached, quant)) != 1:
            names = _of_quant(listed := _models(client.list_files(holder)), quant)
            if len(names) != 1:
                several = f"several files are in {quant}, so put one's name after the colon"
                cause = several if names else f"no GGUF file is in {quant}; it has"
                raise KogcError(printable(f"{self.name}: {cause}: {', '.join(names or listed) or 'none'}"))
        paths = [self._fetched(name) for name in shard_names(names[0])]
        return GgufFile(paths[0])

    def _fetched(self, name: str) -> Path:
        snapshot = client.cached_snapshot(holder := self._holder.name)
        if snapshot and (snapshot / name).is_file():
            return snapshot / name
        if not (path := client.download(holder, snapshot, name)):
            raise KogcError(f"{self.name}: the hub lacks {printable(name)}")
        return path


def is_gguf(name: str) -> bool:
    """Whether a path is such a file, or a folder whose only weights are in such files."""
    if os.path.isdir(name):
        return not any(Path(name).glob("*.safetensors")) and bool(_models(path.name for path in Path(name).glob("*.*")))
    return name.lower().endswith(".gguf") and os.path.isfile(name)


def _models(names: Iterable[str]) -> list[str]:
    """Those of GGUF files, less later shards and vision's projectors."""
    files = (
        name for name in names if name.lower().endswith(".gguf") and not re.search(r"(^|/)\.|mmproj", name.lower())
    )
    return sorted(name for name in files if not (shard := SHARD.fullmatch(name)) or int(shard[2]) == 1)


def _of_quant(names: list[str], quant: str) -> list[str]:
    """Those in a quantisation, or of a name. Of a model that is there both whole and in shards, the whole."""
    stems = {_stem(name): name for name in sorted(names, key=len, reverse=True)}
    wanted = _stem(quant)
    named = [name for stem, name in stems.items() if wanted == stem.rpartition("/")[2]]
    return sorted(named or (name for stem, name in stems.items() if (end := _QUANT.search(stem)) and end[1] == wanted))


def _stem(name: str) -> str:
    return (shard[1] if (shard := SHARD.fullmatch(name)) else name).lower().removesuffix(".gguf")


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
