"""Checkpoints as published: safetensors, sharded or not."""

from __future__ import annotations

import fnmatch
import math
from collections.abc import Sequence
from pathlib import Path

import ml_dtypes
import numpy as np

from kogc.base.errors import KogcError, printable, suggest
from kogc.checkpoint import Checkpoint, Tensor
from kogc.checkpoint.headers import Header, read_headers
from kogc.checkpoint.quantised import Quantised
from kogc.checkpoint.stacks import first_members, member_of_stack
from kogc.formats import FORMATS, PLAIN, SCALED
from kogc.formats.finite import all_finite
from kogc.weights import Weight

_INDEX_TYPES = {"i32": np.int32, "i64": np.int64}


class Safetensors(Checkpoint):
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._headers, self._absent = read_headers(folder)

    def formats(self) -> dict[str, str]:
        return {name: header.format for name, header in (*first_members(self._headers), *self._headers.items())}

    def _find(self, weight: Weight) -> tuple[Header, tuple[str, ...]] | None:
        """A weight's tensor, and the stacks of which that is a part, if it is one."""
        if name := next((name for name in weight.tensors if name in self._headers), None):
            return self._headers[name], ()
        return member_of_stack(self._headers, weight.tensors[0])

    def _header(self, weight: Weight) -> Header:
        found = self._find(weight)
        assert found, "`check` comes first"
        return found[0]

    def describe(self, weight: Weight) -> str:
        return str(self._header(weight))

    def check(self, weights: Sequence[Weight], ignored: Sequence[str]) -> None:
        files = [file for weight in weights for file in weight.files]
        unused = set(self._headers) - {name for weight in files for name in weight.tensors}
        taken: dict[tuple[str, ...], set[Header]] = {}
        for weight in files:
            wanted = f"`{weight.name}` ({weight.where})"
            if not (found := self._find(weight)):
                name = next((name for name in weight.tensors if name in self._absent), weight.tensors[0])
                if name in self._absent:
                    raise KogcError(printable(f"{self._absent[name]}: this shard is missing; it holds `{name}`"))
                near = [each for each in unused if each[: len(name) // 2] == name[: len(name) // 2]] or unused
                raise KogcError(printable(f"{self.folder}: missing tensor `{name}`, for {wanted}{suggest(name, near)}"))
            header, stacks = found
            if stacks:
                taken.setdefault(stacks, set()).add(header)
            if weight.indices and header.format not in _INDEX_TYPES:
                raise KogcError(f"{header} is {header.format.upper()}, but {wanted} holds indices, in I32 or I64")
            if not weight.indices and header.format not in FORMATS:
                raise KogcError(
                    f"{header} is {header.format.upper()}, an unknown format or quantisation; "
                    f"kogc reads {', '.join(each.title for each in FORMATS.values())}"
                )
            if not weight.fits(header.shape):
                cause = f"has shape {list(header.shape)}, but {wanted} needs {list(weight.usual_shape)}"
                raise KogcError(f"{header} {cause}")
            if header.scales and (weight.transposed or header.shape[-1] != weight.columns):
                raise KogcError(f"{header} is quantised, so {wanted} must be a matrix whose inputs are its columns")
        for stacks, parts in taken.items():
            if sum(part.bytes for part in parts) != (stack := self._headers[stacks[0]]).bytes:
                raise KogcError(f"{stack} has shape {list(stack.shape)}, which is more than the model's experts take")
            unused -= set(stacks)
        if strays := sorted(name for name in unused if not any(fnmatch.fnmatchcase(name, p) for p in ignored)):
            others = f" (and {len(strays) - 1} more)" if strays[1:] else ""
            raise KogcError(
                f"{self._headers[strays[0]].file}: unused tensor `{printable(self._headers[strays[0]].name)}`{others}; "
                "declare it under the spec's `weights`, or list it under `ignore`"
            )

    def _tensor(self, weight: Weight, index: int | None) -> Tensor:
        if not _is_finite(tensor := self._as_stored(weight, index), may_mask=not weight.inputs):
            raise KogcError(f"{self._header(weight)} holds NaN or infinity; download or export the checkpoint again")
        return tensor

    def _as_stored(self, weight: Weight, index: int | None) -> Tensor:
        header = self._header(weight)
        part = (0, 1) if index is None else (index, weight.stored[0])
        if header.scales:
            return _quantised(header, header.scales, *part)
        if weight.indices:  # fp32 holds them exactly
            indices = np.ndarray(header.shape, _INDEX_TYPES[header.format], header.read())
            if indices.min() < 0 or indices.max() >= weight.indices:
                raise KogcError(f"{header} has an index outside 0 to {weight.indices - 1}")
            return indices.astype(np.float32)
        dtype = np.dtype(PLAIN[header.format].dtype)
        if index is None:
            return np.ndarray(header.shape, dtype, header.read())
        if weight.transposed and header.shape[0] != weight.stored[0]:  # the members' bytes are not together
            return np.split(np.ndarray(header.shape[-2:], dtype, header.read()), weight.stored[0], axis=1)[index]
        return np.ndarray(header.shape[1:] if weight.transposed else weight.stored[1:], dtype, header.read(*part))


def _is_finite(tensor: Tensor, may_mask: bool) -> bool:
    if isinstance(tensor, Quantised):
        return SCALED[tensor.format].is_finite(tensor.codes, tensor.scales)
    return all_finite(tensor, may_mask)


def _quantised(header: Header, stored: Header, index: int, parts: int) -> Quantised:
    facts = SCALED[header.format]
    rows, shared = math.prod(header.shape[:-1]) // parts, facts.block[0]
    data = stored.read(index, parts) if shared == 1 else stored.read()
    dtype = PLAIN[stored.format].dtype if stored.format in PLAIN else ml_dtypes.float8_e8m0fnu
    scales = facts.scales_from(data.view(dtype)).reshape(-1, stored.shape[-1])
    if shared > 1:
        scales = scales.repeat(shared, axis=0)[index * rows :][:rows]
    return Quantised(header.format, header.read(index, parts).reshape(rows, -1), scales)
