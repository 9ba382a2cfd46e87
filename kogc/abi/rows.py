"""Where each row of a product is packed. The prompt program takes rows in their own order, whichever task has them."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kogc.abi.manifest import Manifest, Product
from kogc.abi.segments import Extent, map_streams
from kogc.abi.structs import ROW_PLACE


def packing_of(product: Product, extent: Extent) -> object:
    """Products for which this is equal have equal tables."""
    batches = tuple((*batch[:3], tuple(map(tuple, batch.begins))) for batch in extent.batches)
    return product.layout.substreams, _rows_of(product), batches


def row_tables(manifest: Manifest) -> NDArray[Any]:
    """One after another, as `Launch::rows` has them."""
    assert manifest.chunks
    plans = [manifest.streamed, *([manifest.learned.streamed] if manifest.learned else [])]
    extents = [map_streams(manifest.target, plan).extents for plan in plans]
    tables = (
        _table(plans[module].products[number], extents[module][number], items)
        for module, number, items in manifest.chunks.row_tables
    )
    return np.concatenate([np.zeros(0, ROW_PLACE), *tables])


def _rows_of(product: Product) -> tuple[int, ...]:
    return tuple(math.prod(piece.shape) // product.layout.columns for piece in product.pieces)


def _table(product: Product, extent: Extent, items: int) -> NDArray[Any]:
    """It counts [item][piece][row]. Offsets count from the extent."""
    pieces, substreams = [np.zeros(rows, ROW_PLACE) for rows in _rows_of(product)], product.layout.substreams
    for batch in extent.batches:
        tasks, first = batch.offset + np.arange(len(batch.begins[0]))[:, None] * batch.stride * substreams, 0
        for piece, count, begins in zip(pieces, batch.counts, batch.begins, strict=True):
            at, own = np.array(begins)[:, None] + np.arange(count), first + np.arange(count)
            piece["offset"][at], piece["row"][at] = tasks + own % substreams * batch.stride, own
            piece["rows"][at], first = sum(batch.counts), first + count
    return np.concatenate([piece.reshape(items, -1) for piece in pieces], axis=1).ravel()
