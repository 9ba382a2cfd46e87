"""Folders of model files, on disk or on the Hugging Face hub."""

from __future__ import annotations

import contextlib
import os
import re
from dataclasses import dataclass
from pathlib import Path

from kogc.cache import cache_root
from kogc.errors import KogcError, printable
from kogc.files import read_json

_HUB_ID = re.compile(r"(\w[\w.-]{0,95}/\w[\w.-]{0,95})(?:@([\w./-]{1,200}))?", re.ASCII)
_INDEX = "model.safetensors.index.json"
WEIGHT_SUFFIXES = (".safetensors", ".gguf", ".bin", ".pt", ".pth")
# Offline, a cached model that lacks one of these is taken not to have it.
_OPTIONAL = {"generation_config.json", "chat_template.jinja", "special_tokens_map.json", "tokenizer_config.json"}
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

    def file(self, name: str) -> Path | None:
        """A file's path, or None if the model has no such file."""
        path = Path(self.name, name) if self.local else self._fetch(name)
        return path if path and os.path.isfile(path) else None

    def cached_commit(self) -> str | None:
        """The hub's commit that its files come from on this machine, if any have been fetched."""
        repo, _, revision = self.name.partition("@")
        snapshot = None if self.local else _cached_snapshot(repo, revision or "main")
        return snapshot.name if snapshot else None

    def tokenizer(self) -> Path | None:
        """The best tokenizer file that can be had. A failed download counts only if there is none."""
        failures = []
        for name in _TOKENIZERS:
            try:
                if path := self.file(name):
                    return path
            except KogcError as error:
                failures.append(error)
        if failures:
            raise failures[0]
        return None

    def has_weights_here(self) -> bool:
        """Whether the tensors' headers can be read with no download."""
        config = None if self.local else self.file("config.json")
        folder = config.parent if config else Path(self.name)
        if self.local or not (index := folder / _INDEX).is_file():
            return any(folder.glob("*.safetensors"))
        return all(os.path.isfile(folder / shard) for shard in _shards(index))

    def refuse_adapter(self) -> None:
        """transformers would apply an adapter that lies beside the weights, so they alone are not the model."""
        try:
            found = self.file(_ADAPTER)
        except KogcError:
            if not self.has_weights_here():  # a cached model runs offline, and is judged by the files that it has
                raise
            found = None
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
        config = self.file("config.json")
        sharded = config and config.with_name(_INDEX).is_file()
        if not sharded and (single := self.file("model.safetensors")):
            return single.parent
        if not (index := self.file(_INDEX)):
            raise KogcError(f"{self.name}: the hub has no safetensors weights for this model")
        for shard in _shards(index):
            self.file(shard)
        return index.parent

    def _fetch(self, name: str) -> Path | None:
        repo, _, revision = self.name.partition("@")
        # Every file comes from one commit, so a later push cannot mix two models.
        if snapshot := _cached_snapshot(repo, revision or "main"):
            revision = snapshot.name
            if (snapshot / name).is_file():
                return snapshot / name
            if (snapshot.parents[1] / ".no_exist" / revision / name).exists() or _absent(revision, name).exists():
                return None

        from huggingface_hub import errors, hf_hub_download

        try:
            return Path(hf_hub_download(repo, name, revision=revision or None))
        except errors.LocalEntryNotFoundError as error:
            absent = getattr(getattr(error.__cause__, "response", None), "status_code", None) == 404
            if snapshot and (name in _OPTIONAL or (absent and name in (*_TOKENIZERS, _ADAPTER))):
                if absent:
                    with contextlib.suppress(OSError):
                        _absent(revision, name).parent.mkdir(parents=True, exist_ok=True)
                        _absent(revision, name).touch()
                return None
            cause = "the hub cannot be reached, and it is not in the cache"
        except errors.EntryNotFoundError:
            return None
        except errors.GatedRepoError:
            cause = "the model is gated; accept its terms on huggingface.co, then run `hf auth login`"
        except errors.RevisionNotFoundError:
            cause = f"the hub has no revision `{revision}` of it"
        except errors.RepositoryNotFoundError:
            cause = "there is no such folder here, and no such model on the hub (a private one needs `hf auth login`)"
        except Exception as error:  # the hub's HTTP client and its errors change from release to release
            cause = printable(str(error).strip().partition("\n")[0])[:300] or type(error).__name__
        raise KogcError(f"{self.name}: cannot fetch {name}: {cause}")


def _absent(commit: str, name: str) -> Path:
    """Marks a file that a mirror lacks. The hub's client does not, so every start would ask again."""
    return cache_root() / "absent" / commit / name


def _shards(index: Path) -> list[str]:
    listed = read_json(index).get("weight_map")
    names = {str(name) for name in listed.values()} if isinstance(listed, dict) else set()
    return sorted(name for name in names if Path(name).name == name)


def _cached_snapshot(repo: str, revision: str) -> Path | None:
    """Reads the hub cache's documented layout, since importing its client would take a fifth of a cached start."""
    from huggingface_hub.constants import HF_HUB_CACHE

    root = Path(HF_HUB_CACHE, f"models--{repo.replace('/', '--')}")
    try:
        reference = root / "refs" / revision
        snapshot = root / "snapshots" / (reference.read_text().strip() if reference.is_file() else revision)
        return snapshot if (snapshot / "config.json").is_file() else None
    except (OSError, ValueError):
        return None
