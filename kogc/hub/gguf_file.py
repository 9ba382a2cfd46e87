"""What a GGUF file says of itself. A vocabulary is slow to read, so the result is cached."""

from __future__ import annotations

import functools
import json
import math
import re
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from kogc.base import limits
from kogc.base.cache import UnwritableCache, cached_binaries, digest
from kogc.base.errors import KogcError, printable
from kogc.base.files import DATA, LFS_ADVICE, LFS_POINTER, read_json

SHARD = re.compile(r"(.+)-(\d{5})-of-(\d{5})\.gguf")
TOKENIZER_FACTS = DATA / "model_specs" / "gguf.json"
CONTROL = 3  # a token's type
_MOST_LISTED = 1024  # numbers of a tensor that a config may take
_ENTRY_VALUES = 64  # a tensor's entry takes about as long to read
_END_KEYS = "eos", "eot", "eom"


class Stored(NamedTuple):
    file: Path
    type: str
    shape: tuple[int, ...]  # the slowest dimension first
    span: tuple[int, int]
    values: list[float] | None  # of a short vector outside the layers


@dataclass(frozen=True)
class GgufFile:
    """With its other shards, if it is the first of several."""

    path: Path

    @functools.cached_property
    def _parts(self) -> dict[Path, dict[str, bytes]]:
        return {path: _described(path) for path in _shards(self.path)}

    @functools.cached_property
    def metadata(self) -> dict[str, Any]:
        """Without the vocabulary, but with `eos_token_ids`: all that end an answer."""
        return dict(json.loads(self._parts[self.path]["metadata"]))

    @property
    def vocabulary(self) -> bytes:
        """The keys that start with `tokenizer.`, as JSON."""
        return self._parts[self.path]["vocabulary"]

    @functools.cached_property
    def tensors(self) -> dict[str, Stored]:
        found: dict[str, Stored] = {}
        for path, part in self._parts.items():
            for name, (kind, shape, span, values) in json.loads(part["tensors"]).items():
                if name in found:
                    raise KogcError(f"{path}: tensor `{printable(name)}` is also in {found[name].file.name}")
                found[name] = Stored(path, kind, tuple(shape), tuple(span), values)
        return found


def shard_names(name: str) -> list[str]:
    """All the files of the model that has this one."""
    if not (match := SHARD.fullmatch(name)) or not int(match[3]):
        return [name]
    return [f"{match[1]}-{number + 1:05}-of-{match[3]}.gguf" for number in range(int(match[3]))]


def _shards(first: Path) -> list[Path]:
    if (paths := [first.with_name(name) for name in shard_names(first.name)])[0] != first:
        raise KogcError(f"{first}: this is a later shard; name the first")
    if missing := next((path for path in paths if not path.is_file()), None):
        raise KogcError(f"{missing}: this shard is missing")
    return paths


def _described(path: Path) -> dict[str, bytes]:
    def build(folder: Path) -> None:
        for name, text in _parsed(path).items():
            (folder / name).write_bytes(text)

    try:
        with path.open("rb") as opened:
            start, status = opened.read(len(LFS_POINTER)), path.stat()
    except OSError as error:
        raise KogcError(f"{path}: cannot read it: {error.strerror}") from None
    if not start.startswith(b"GGUF"):
        raise KogcError(f"{path}: {LFS_ADVICE if start == LFS_POINTER else 'this is not a GGUF file; fetch it again'}")
    if start[4:7] == bytes(3) and any(start[7:8]):  # its version
        raise KogcError(f"{path}: this GGUF file is big-endian; take the usual, little-endian one")
    stamp = [str(path.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns]
    try:
        files = cached_binaries([stamp, digest(Path(__file__)), digest(TOKENIZER_FACTS)], build)
    except UnwritableCache:
        return _parsed(path)
    return {name: file.read_bytes() for name, file in files.items()}


def _reader(path: Path) -> Any:
    import gguf
    import numpy as np

    kinds = gguf.GGUFValueType

    class Reader(gguf.GGUFReader):
        """It would walk a damaged count's worth of entries, and take seconds to make an array of each token."""

        values = 0

        def _count(self, values: int) -> None:
            self.values += values
            if self.values > limits.GGUF_VALUES:
                raise ValueError(f"its header has over {limits.GGUF_VALUES:,} values")

        def _get(self, offset: int, dtype: Any, count: Any = 1, override_order: Any = None) -> Any:
            if offset + np.dtype(dtype).itemsize * int(count) > len(self.data):
                raise ValueError("it ends too soon")
            return np.frombuffer(self.data, dtype, int(count), offset)

        def _build_tensor_info(self, offs: int, count: int) -> Any:
            self._count(_ENTRY_VALUES * int(count))
            return super()._build_tensor_info(offs, count)

        def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
            if raw_type != kinds.ARRAY:
                return super()._get_field_parts(orig_offs, raw_type)
            kind, count = struct.unpack("<IQ", self._get(orig_offs, np.uint8, 12))
            self._count(count)
            end, types, parts, data = orig_offs + 12, [kinds.ARRAY, kinds(kind)], [], self.data.data
            if kind != kinds.STRING:
                numbers = self._get(end, self.gguf_scalar_to_np[kind], count)
                return 12 + numbers.nbytes, [numbers], [0], types
            for _ in range(count):
                start, end = end + 8, end + 8 + int.from_bytes(data[end : end + 8], "little")
                if end > len(data):
                    raise ValueError("it ends too soon")
                parts.append(data[start:end])
            return end - orig_offs, parts, list(range(count)), types

    with np.errstate(over="ignore"):
        return Reader(path)


def _check_places(reader: Any) -> None:
    """Tensors lie end to end, so a damaged place, shape or type shows."""
    end, alignment = int(reader.data_offset), int(reader.alignment)
    for tensor in sorted(reader.tensors, key=lambda tensor: tensor.data_offset):
        if tensor.data_offset != end or not tensor.n_elements or not len(tensor.shape):
            raise ValueError(f"tensor `{tensor.name}` is empty or out of place")
        end += -(-tensor.n_bytes // alignment) * alignment
    if reader.tensors and end < len(reader.data):
        raise ValueError("it goes on after its last tensor")


def _parsed(path: Path) -> dict[str, bytes]:
    try:
        _check_places(reader := _reader(path))
        metadata = {key: _shortest(field.contents(), field.types[-1].name) for key, field in reader.fields.items()}
        tensors = {
            each.name: [
                each.tensor_type.name.lower(),
                each.shape.tolist()[::-1],
                [each.data_offset, each.data_offset + each.n_bytes],
                _shortest(each.data.tolist(), "FLOAT32") if _is_listed(each) else None,
            ]
            for each in reader.tensors
        }
        vocabulary = {key: metadata.pop(key) for key in list(metadata) if key.startswith("tokenizer.")}
        metadata["eos_token_ids"] = _ends(vocabulary)
    except (ValueError, LookupError, TypeError, OverflowError, RecursionError, OSError) as error:
        cause = printable(str(error))[:200]
        if "GGMLQuantizationType" in cause:
            raise KogcError(f"{path}: a tensor has an unknown type ({cause}); take a file such as Q4_K_M") from None
        raise KogcError(f"{path}: this GGUF file is truncated or damaged ({cause}); fetch it again") from None
    parts = {"metadata": metadata, "vocabulary": vocabulary, "tensors": tensors}
    return {name: json.dumps(part).encode() for name, part in parts.items()}


def _is_listed(tensor: Any) -> bool:
    is_vector = tensor.tensor_type.name == "F32" and len(tensor.shape) == 1
    return is_vector and tensor.n_elements <= _MOST_LISTED and not tensor.name.startswith("blk.")


def _shortest(value: Any, kind: str) -> Any:
    """1e-5 for the fp32 number that is nearest to it, as the original config had it."""
    import numpy as np

    if isinstance(value, list):
        return [_shortest(each, kind) for each in value] if len(value) <= _MOST_LISTED else value
    return float(str(np.float32(value))) if kind == "FLOAT32" and math.isfinite(value) else value


def _ends(vocabulary: dict[str, Any]) -> list[int]:
    """A file names one, where the original's generation_config.json may have listed several."""
    tokens, types = (vocabulary.get(f"tokenizer.ggml.{key}", []) for key in ("tokens", "token_type"))
    named = [vocabulary.get(f"tokenizer.ggml.{key}_token_id") for key in _END_KEYS]
    usual = set(read_json(TOKENIZER_FACTS)["ends"])
    found = [
        i for i, (token, kind) in enumerate(zip(tokens, types, strict=False)) if kind == CONTROL and token in usual
    ]
    return [each for each in dict.fromkeys([*named, *found]) if each is not None]
