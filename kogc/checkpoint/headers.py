"""The tensors in a folder of safetensors files, with each quantised matrix's codes and scales taken as one."""

from __future__ import annotations

import json
import math
import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from kogc.base.errors import KogcError, printable
from kogc.base.files import LFS_ADVICE, LFS_POINTER, read_json
from kogc.formats import SCALED
from kogc.formats.format import Naming, Scaled
from kogc.hub.repository import WEIGHT_SUFFIXES

_WHOLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_NAMINGS = [(facts, naming) for facts in SCALED.values() for naming in facts.namings]


@dataclass(frozen=True)
class Header:
    name: str
    file: Path
    format: str
    shape: tuple[int, ...]  # in values
    span: tuple[int, int]  # of the file's bytes
    scales: Header | None = None

    def __str__(self) -> str:
        return f"{self.file}: tensor `{printable(self.name)}`"

    @property
    def bytes(self) -> int:
        return self.span[1] - self.span[0]

    def read(self, index: int = 0, parts: int = 1) -> NDArray[np.uint8]:
        """One of equal parts of the bytes. They are read, since a mapping would count the whole file as resident."""
        data = np.empty(self.bytes // parts, np.uint8)
        try:
            with self.file.open("rb") as opened:
                opened.seek(self.span[0] + index * data.size)
                if opened.readinto(data.data) != data.size:
                    raise OSError("the file is truncated")
        except OSError as error:
            raise KogcError(f"{self} cannot be read: {error}") from None
        return data


def read_headers(folder: Path) -> tuple[dict[str, Header], dict[str, Path]]:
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
    absent = {name: file for name, file in listed.items() if file in missing}
    for facts, naming in _NAMINGS:
        codes, scales = naming.codes, naming.scales
        is_alone = sum((other.codes, other.scales) == (codes, scales) for _, other in _NAMINGS) == 1
        for stem in [each.removesuffix(codes) for each in (*headers, *absent) if each.endswith(codes)]:
            if lost := absent.get(stem + codes) or absent.get(stem + scales):
                headers.pop(stem + codes, None), headers.pop(stem + scales, None)
                absent[f"{stem}.weight"] = lost
            elif stem + scales in headers and (is_alone or headers[stem + codes].format in naming.code_types):
                headers[f"{stem}.weight"] = joined(facts, naming, headers.pop(stem + codes), headers.pop(stem + scales))
                headers.pop(f"{stem}.weight_shape", None)
    return headers, absent


def joined(facts: Scaled, naming: Naming, codes: Header, scales: Header) -> Header:
    """A format or shape that is not understood is an error only if the tensor is used."""
    name, shape, (rows, columns) = facts.name, codes.shape, facts.block
    if naming.in_blocks and shape[-1:] == (columns // naming.per_element,) and len(shape) > 2:
        shape = (*shape[:-2], shape[-2] * columns)
    elif shape:
        shape = (*shape[:-1], shape[-1] * naming.per_element)
    if codes.format not in naming.code_types or scales.format not in naming.scale_types:
        name = f"{codes.format} with {scales.format} scales"
    elif (
        len(shape) < 2
        or (rows > 1 and len(shape) > 2)
        or (rows == 1 and shape[-1] % columns)
        or math.prod(shape) * facts.bits != 8 * codes.bytes
        or scales.shape != (*shape[:-2], -(-shape[-2] // rows), -(-shape[-1] // columns))
    ):
        name = f"{codes.format} {list(codes.shape)} with scales {list(scales.shape)}"
    return Header(codes.name, codes.file, name, shape, codes.span, scales)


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
