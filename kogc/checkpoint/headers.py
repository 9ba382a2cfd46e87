"""Where a tensor is stored, and the tensors in a folder of safetensors files."""

from __future__ import annotations

import json
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from kogc.base.errors import KogcError, printable
from kogc.base.files import LFS_ADVICE, LFS_POINTER, read_json
from kogc.checkpoint import Tensor
from kogc.formats import PLAIN
from kogc.hub.repository import WEIGHT_SUFFIXES

_WHOLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_TYPES = {name: each.dtype for name, each in PLAIN.items()} | {
    "u8": np.uint8, "i8": np.int8, "i32": np.int32, "i64": np.int64,
    "f8_e4m3": ml_dtypes.float8_e4m3fn, "f8_e8m0": ml_dtypes.float8_e8m0fnu,
}  # fmt: skip


@dataclass(frozen=True)
class Header:
    name: str
    file: Path
    format: str
    shape: tuple[int, ...]  # in values
    span: tuple[int, int]  # of the file's bytes
    reader: Callable[[int, int], Tensor] | None = None  # of so many rows from one on, unless the bytes are the values
    first_row: int = 0  # among the reader's
    problem: str = ""  # which is an error only if the tensor is used

    def __str__(self) -> str:
        return f"{self.file}: tensor `{printable(self.name)}`"

    @property
    def bytes(self) -> int:
        return self.span[1] - self.span[0]

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(_TYPES[self.format])

    def array(self) -> NDArray[Any]:
        return np.ndarray(self.shape, self.dtype, self.read())

    def rows(self, first: int, count: int, total: int) -> NDArray[Any]:
        return self.read(first, total, count).view(self.dtype).reshape(count, -1)

    def inconsistent(self, cause: str) -> KogcError:
        return KogcError(f"{self} {cause}; the checkpoint is inconsistent")

    def read(self, index: int = 0, parts: int = 1, count: int = 1) -> NDArray[np.uint8]:
        """Some of equal parts of the bytes. They are read, since a mapping would count the whole file as resident."""
        data = np.empty(self.bytes // parts * count, np.uint8)
        try:
            with self.file.open("rb") as opened:
                opened.seek(self.span[0] + index * (self.bytes // parts))
                if opened.readinto(data.data) != data.size:
                    raise OSError("the file is truncated")
        except OSError as error:
            raise KogcError(f"{self} cannot be read: {error}") from None
        return data


def stored_headers(folder: Path) -> tuple[dict[str, Header], dict[str, Path]]:
    """The tensors that are there, and the files of those that an index lists in vain, as with draft layers."""
    listed, headers = _index(folder), dict[str, Header]()
    if (whole := folder / _WHOLE).is_file() and whole not in listed.values():
        listed = {}  # it is left from an earlier save, and transformers passes it over too
    files = sorted(set(listed.values())) or [_single(folder)]
    missing = {file for file in files if not os.path.isfile(file)}
    for header in (header for file in files if file not in missing for header in _headers(file)):
        if header.name in headers:
            raise KogcError(f"{header} is also in {headers[header.name].file.name}")
        headers[header.name] = header
    return headers, {name: file for name, file in listed.items() if file in missing}


def _index(folder: Path) -> dict[str, Path]:
    if not (path := folder / _INDEX).is_file():
        return {}
    files = read_json(path).get("weight_map")
    if not isinstance(files, dict) or not all(isinstance(file, str) for file in files.values()):
        files = {"": "/"}
    if any(Path(file).name != file for file in set(files.values())):
        raise KogcError(f"{path}: `weight_map` must map each tensor to a file in the same folder")
    paths = {file: folder / file for file in set(files.values())}
    return {name: paths[file] for name, file in files.items()}


def _single(folder: Path) -> Path:
    files = sorted(folder.glob("*.safetensors"))
    if (usual := folder / _WHOLE) in files:
        return usual
    if len(files) != 1:
        found = f"several .safetensors files but no {_INDEX}" if files else "no .safetensors file"
        if not files and (others := sorted(f.name for f in folder.iterdir() if f.suffix in WEIGHT_SUFFIXES)):
            found += f" (kogc does not read {printable(others[0])})"
        raise KogcError(f"{folder}: {found}; pass --checkpoint DIR, a hub id, or `random`")
    return files[0]


def _headers(file: Path) -> list[Header]:
    """safetensors checks the file. It cannot give NumPy 8-bit floats, so the bytes are then found from the header."""
    try:
        with safe_open(file, framework="numpy", backend="pread"), file.open("rb") as opened:
            entries = json.loads(opened.read(int.from_bytes(opened.read(8), "little")))
            start = opened.tell()
    except SafetensorError as error:
        with file.open("rb") as opened:
            if opened.read(len(LFS_POINTER)) == LFS_POINTER:
                raise KogcError(f"{file}: {LFS_ADVICE}") from None
        raise KogcError(
            f"{file}: truncated, or not a safetensors file ({printable(str(error))}); fetch it again"
        ) from None
    except OSError as error:
        raise KogcError(f"{file}: cannot read it: {error}") from None
    entries.pop("__metadata__", None)
    return [
        Header(name, file, entry["dtype"].lower(), tuple(entry["shape"]), (start + begin, start + end))
        for name, entry in entries.items()
        for begin, end in [entry["data_offsets"]]
    ]
