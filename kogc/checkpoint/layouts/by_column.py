"""AWQ's and GPTQ's matrices, which are stored transposed, with a zero point for each group."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from kogc.checkpoint.headers import Header
from kogc.checkpoint.layouts.groups import column_order, fields, in_order, require, require_groups, scales_for
from kogc.checkpoint.quantised import Quantised
from kogc.formats import SCALED
from kogc.formats.codes import QUARTER, Bytes, packed
from kogc.formats.methods import Settings
from kogc.formats.scheme import Scheme, Unsupported

Parts = dict[str, Header]
GROUPS = ".g_idx"
ENDINGS = ".qweight", ".qzeros", ".scales", GROUPS
_AWQ_FIELDS = [0, 4, 1, 5, 2, 6, 3, 7]  # that hold each of a word's eight rows


def has_matrix(parts: Parts) -> bool:
    return ".qweight" in parts


def codes_of(parts: Parts) -> Header:
    return parts[".qweight"]


def joined(parts: Parts, scheme: Scheme | None, settings: Settings) -> Header:
    if not scheme or (method := settings.get("quant_method")) not in ("awq", "gptq"):
        raise Unsupported("it looks like AWQ or GPTQ, but the config's `quantization_config` does not say so")
    if missing := [each for each in ENDINGS[:3] if each not in parts]:
        raise Unsupported(f"{method.upper()} with no `{missing[0][1:]}`")
    codes, facts = codes_of(parts), SCALED[scheme.format()]
    require(codes, ("i32",))
    each, (first, second) = 32 // facts.bits, codes.shape if len(codes.shape) == 2 else (0, 0)
    rows, columns = (second * each, first) if method == "awq" else (second, first * each)
    if not rows or not columns or columns % QUARTER:
        raise Unsupported(f"{method.upper()} of the shape {list(codes.shape)}, whose rows are not whole groups of 32")
    groups = -(-columns // (scheme.block[1] or columns))
    require(parts[".scales"], ("f16", "bf16", "f32"), (groups, rows))
    require(parts[".qzeros"], ("i32",), (groups, -(-rows // each)))
    require_groups(parts.get(GROUPS), scheme, columns)
    matrix = _Matrix(scheme, method == "awq", rows, columns, parts)
    return replace(codes, format=facts.name, shape=(rows, columns), reader=matrix.read)


@dataclass(frozen=True, eq=False)
class _Matrix:
    scheme: Scheme
    is_awq: bool
    rows: int
    columns: int
    parts: Parts

    def read(self, first: int, count: int) -> Quantised:
        facts, wanted = SCALED[self.scheme.format()], slice(first, first + count)
        words = np.ascontiguousarray(codes_of(self.parts).array().T)
        if self.is_awq:
            numbers = np.stack([(words >> 4 * field).astype(np.uint8) for field in _AWQ_FIELDS], axis=1)
            codes = packed(numbers.reshape(self.rows, -1)[wanted], 4).reshape(count, -1)
        else:
            codes = words[wanted].view(np.uint8)
        codes = in_order(codes, facts.bits, column_order(self.parts.get(GROUPS), self.scheme, self.columns))
        scales, zeros = self.parts[".scales"].array().T[wanted], self._zeros(facts.bits).T[wanted]
        return Quantised(facts.name, codes, scales_for(facts, scales, zeros, self.scheme.block[1], self.columns))

    def _zeros(self, bits: int) -> Bytes:
        words = (stored := self.parts[".qzeros"]).array().view(np.uint32)
        if self.scheme.zeros_lack_one:  # GPTQModel subtracts from whole words, so a field of 0 borrows from the next
            words = words + np.uint32(0xFFFFFFFF // (2**bits - 1))
        zeros = fields(words, bits)
        if self.is_awq:
            return np.asarray(zeros.reshape(len(zeros), -1, 8)[..., _AWQ_FIELDS].reshape(zeros.shape))
        zeros = zeros[:, : self.rows]
        if self.scheme.is_symmetric and (zeros == zeros.flat[0]).all() and abs(int(zeros.flat[0]) - 2**bits / 2) == 1:
            other = "gptq_v2" if self.scheme.zeros_lack_one else "gptq"
            raise stored.inconsistent(
                f"has the zero points of `checkpoint_format: {other}`, which the config does not say"
            )
        return np.asarray(zeros)
