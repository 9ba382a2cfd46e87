"""Packs a checkpoint into the ranks' streams and tables. Each thread holds the tensors of one phase, or one expert."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import numpy as np

from kogc.abi.manifest import Manifest, Product, Table
from kogc.abi.segments import Batch, Extent, map_streams
from kogc.base.errors import KogcError
from kogc.base.host import usable_cores
from kogc.checkpoint import Checkpoint, Tensor
from kogc.formats import SCALED
from kogc.formats.codes import Bytes
from kogc.runtime.device import Memory
from kogc.runtime.memory import as_bytes
from kogc.runtime.shards import plain_rows, quantised_rows

Progress = Callable[[int, int], None]  # elements done, and in all
Places = Sequence[tuple[Memory, int]]  # zeroed memory, by its rank and address
_MOST_THREADS = 16


def pack(
    manifest: Manifest,
    checkpoint: Checkpoint,
    streams: Places,
    tables: Places,
    progress: Progress,
    draft_streams: Places = (),
) -> None:
    """Each rank has its own streams. The tables are the same for all. With no streams for it, no drafter is read."""
    modules = [(manifest.streamed, manifest.sizes.streams, streams)]
    if manifest.learned and draft_streams:
        modules.append((manifest.learned.streamed, manifest.learned.stream_bytes, draft_streams))
    wanted = [bool(draft_streams) or not weight.of_drafter for weight in manifest.weights]
    jobs: list[tuple[int, Callable[[], None]]] = [
        (manifest.weights[table.weight].size, partial(_pack_table, manifest, table, checkpoint, tables))
        for table in manifest.tables
        if wanted[table.weight]
    ]
    for plan, planned_bytes, places in modules:
        if (mapped := map_streams(manifest.target, plan)).bytes != planned_bytes:
            raise KogcError("the manifest is damaged (its sizes disagree); compile the folder again")
        if (segments := mapped.segments.view(np.uint8)).size:
            for memory, address in places:
                memory.write(address, mapped.bytes - segments.size, segments)
        for product, extent in zip(plan.products, mapped.extents, strict=True):
            size = sum(manifest.weights[piece.weight].size for piece in product.pieces) // max(product.experts, 1)
            for expert in range(product.experts) or [None] if wanted[product.pieces[0].weight] else ():
                jobs.append((size, partial(_pack_product, manifest, product, expert, extent, checkpoint, places)))

    # The few huge tensors go first, while most of the memory is still untouched, so that they do not add to the peak.
    # The rest keep the model's order, which is that of a checkpoint's shards.
    total, done, largest = sum(size for size, _ in jobs), 0, max((size for size, _ in jobs), default=1)
    jobs.sort(key=lambda job: 2 * job[0] < largest)
    pool = ThreadPoolExecutor(max(1, min(usable_cores(), _MOST_THREADS, total // (2 * largest))))
    try:
        for size, future in [(size, pool.submit(job)) for size, job in jobs]:
            future.result()
            progress(done := done + size, total)
    finally:
        pool.shutdown(cancel_futures=True)


def _pack_table(manifest: Manifest, table: Table, checkpoint: Checkpoint, tables: Places) -> None:
    weight = manifest.weights[table.weight]
    if table.format in SCALED:
        data = checkpoint.quantised(weight, checkpoint.tensor(weight), table.format, None).as_table()
    else:
        data = as_bytes(np.ascontiguousarray(checkpoint.read(weight, table.format)))
    for memory, address in tables:
        memory.write(address, table.offset, data)


def _pack_product(
    manifest: Manifest, product: Product, expert: int | None, extent: Extent, checkpoint: Checkpoint, streams: Places
) -> None:
    layout, sources = product.layout, _sources(manifest, product, expert, checkpoint)
    for rank, (memory, address) in enumerate(streams):
        codes, scales = zip(*(source(rank) for source in sources), strict=True)
        with memory.filling(address, extent.offset + (expert or 0) * extent.bytes, extent.bytes) as out:
            for batch in extent.batches:
                shape = len(batch.begins[0]), layout.substreams, layout.substream_bytes(sum(batch.counts))
                layout.pack(
                    _gathered(codes, batch, layout.code_bytes(layout.padded)),
                    _gathered(scales, batch, layout.scale_bytes(layout.padded)),
                    np.ndarray(shape, np.uint8, out, batch.offset, (layout.substreams * batch.stride, batch.stride, 1)),
                )


def _sources(
    manifest: Manifest, product: Product, expert: int | None, checkpoint: Checkpoint
) -> list[Callable[[int], tuple[Bytes, Bytes]]]:
    """For each piece, what gives a rank's codes and scales. Pieces of one tensor read it once."""
    layout, tensors, sources = product.layout, dict[object, Tensor](), list[Callable[[int], tuple[Bytes, Bytes]]]()
    for piece in product.pieces:
        weight = manifest.weights[piece.weight]
        if (key := (weight.tensors, weight.stored)) not in tensors:
            tensors[key] = checkpoint.tensor(weight, expert)
        if not layout.scaled:
            matrix = checkpoint.piece(weight, tensors[key], layout.format, expert)
            sources.append(partial(plain_rows, matrix, piece, columns=layout.columns))
        else:
            found = checkpoint.quantised(weight, tensors[key], layout.format, expert)
            shape = replace(weight if expert is None else weight.member(0), tensors=())
            sources.append(partial(quantised_rows, found, shape, piece._replace(weight=0), layout=layout))
    return sources


def _gathered(matrices: Sequence[Bytes], batch: Batch, width: int) -> Bytes:
    """[task, row, byte]: each task's rows of each matrix, padded with zeros."""
    tasks, real = len(batch.begins[0]), matrices[0].shape[1]
    parts = [
        matrix[begins[0] :][: tasks * count].reshape(tasks, count, real)
        if isinstance(begins, range)
        else matrix[np.add.outer(begins, np.arange(count))]
        for matrix, begins, count in zip(matrices, batch.begins, batch.counts, strict=True)
    ]
    if len(parts) == 1 and real == width:
        return parts[0]
    rows = np.empty((tasks, sum(batch.counts), width), np.uint8)
    rows[:, :, real:] = 0
    np.concatenate(parts, axis=1, out=rows[:, :, :real])
    return rows
