"""A checkpoint's config and its tensors' headers, found without downloading weights."""

from __future__ import annotations

import json
import logging
import os
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from kogc.base.errors import KogcError, printable
from kogc.checkpoint.headers import Header
from kogc.checkpoint.layouts import read_headers
from kogc.hub.repository import Repository, is_gguf, is_hub_id
from kogc.spec.config import Config

log = logging.getLogger("kogc")


@dataclass(frozen=True)
class Survey:
    config: Config
    headers: Mapping[str, Header]  # empty if there is only a config
    repository: Repository | None  # None for a config that is not some folder's config.json


def survey(model: str) -> Survey:
    path = Path(name := os.path.expanduser(model))
    if is_gguf(name) or (is_hub_id(name) and ":" in name):
        raise KogcError(f"{printable(name)}: `init` cannot start from GGUF; give the original model's folder or hub id")
    if os.path.isfile(path) and path.suffix.lower() != ".json":
        raise KogcError(f"{printable(name)}: `init` starts from a checkpoint's folder, a config.json or a hub id")
    if os.path.isfile(path) and path.name != "config.json":
        return Survey(Config.read(path), {}, None)
    repository = Repository.named(str(path.parent) if os.path.isfile(path) else name)
    if not (file := repository.file("config.json")):
        raise KogcError(f"{printable(name)}: there is no config.json")
    config = Config.read(file)
    if repository.has_weights_here():
        return Survey(config, read_headers(file.parent)[0], repository)
    return Survey(config, {} if repository.local else _remote_headers(repository, file.parent.name), repository)


def _remote_headers(repository: Repository, commit: str) -> dict[str, Header]:
    """Each file becomes its header and a hole, so that what reads a local checkpoint can join codes and scales."""
    from huggingface_hub import errors, get_safetensors_metadata

    try:
        files = get_safetensors_metadata(repository.name.partition("@")[0], revision=commit).files_metadata
    except errors.NotASafetensorsRepoError:
        return {}
    except Exception:  # the hub's HTTP client and its errors change from release to release
        log.warning("the tensors' headers cannot be had by themselves, so fetching the weights")
        return read_headers(repository.weights())[0]
    with tempfile.TemporaryDirectory() as scratch:
        index = dict[str, str]()
        for number, file in enumerate(files.values()):
            entries = {
                name: {"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": tensor.data_offsets}
                for name, tensor in file.tensors.items()
            }
            header, path = json.dumps(entries).encode(), Path(scratch, f"{number}.safetensors")
            start = path.write_bytes(len(header).to_bytes(8, "little") + header)
            os.truncate(path, start + max((tensor.data_offsets[1] for tensor in file.tensors.values()), default=0))
            index |= dict.fromkeys(entries, path.name)
        Path(scratch, "model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))
        return read_headers(Path(scratch))[0] if index else {}
