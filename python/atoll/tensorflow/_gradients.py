"""The gradients of a group's calls, for an objective that is the sum of every peer's loss.

Each is made of such calls again, so it has a gradient too.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import tensorflow as tf

from atoll._core import Kind, Neighbors
from atoll._recording import LateNeighbors

if TYPE_CHECKING:
    from atoll.tensorflow._calls import Call


def backward(
    call: "Call", inputs: Sequence[Any], outputs: Sequence[Any], given: Sequence[Any]
) -> list[Any]:
    floating = [index for index, x in enumerate(inputs) if x.dtype.is_floating]
    xs = [inputs[index] for index in floating]
    dys = [
        tf.zeros_like(outputs[i]) if given[i] is None else tf.convert_to_tensor(given[i])
        for i in floating
    ]
    if call.kind is Kind.broadcast:
        dxs = call.other(Kind.reduce, root=call.root)(dys)
    elif call.kind is Kind.neighbor_allreduce:
        dxs = _transposed(call)(dys)
    elif call.kind in (Kind.allreduce, Kind.reduce, Kind.reduce_scatter):
        dxs = _through_reduction(call, xs, dys)
    else:
        dxs = [_to_senders(call, x, dy) for x, dy in zip(xs, dys, strict=True)]
    found = {i: tf.ensure_shape(dx, inputs[i].shape) for i, dx in zip(floating, dxs, strict=True)}
    return [found.get(index) for index in range(len(inputs))]


def _through_reduction(call: "Call", xs: list[Any], dys: list[Any]) -> list[Any]:
    if call.kind is Kind.allreduce and call.op in ("sum", "mean"):
        return list(call.other(Kind.allreduce, op=call.op)(dys))
    add = call.other(Kind.allreduce)
    totals = {
        Kind.allreduce: add,
        Kind.reduce: call.other(Kind.broadcast, root=call.root),
        Kind.reduce_scatter: call.other(Kind.allgather),
    }[call.kind](dys)
    if call.op == "sum":
        return list(totals)
    if call.op == "mean":
        size = call.place()[1]
        return [total / tf.cast(size, total.dtype) for total in totals]
    reduce = call.other(Kind.allreduce, op=call.op)
    slopes = [
        _of_product(add, reduce, x) if call.op == "prod" else _of_extreme(add, reduce, x)
        for x in xs
    ]
    return [total * slope for total, slope in zip(totals, slopes, strict=True)]


def _of_extreme(add: "Call", reduce: "Call", x: Any) -> Any:
    """Peers that tie share it, as in tf.reduce_max."""
    won = tf.cast(tf.equal(x, reduce(x)), tf.int32)
    return tf.cast(won, x.dtype) / tf.cast(add(won), x.dtype)


def _of_product(add: "Call", reduce: "Call", x: Any) -> Any:
    """The product of the other peers' values, with no division by zero."""
    is_zero = tf.cast(tf.equal(x, 0), tf.int32)
    factor = x + tf.cast(is_zero, x.dtype)
    return reduce(factor) / factor * tf.cast(tf.equal(add(is_zero), is_zero), x.dtype)


def _to_senders(call: "Call", x: Any, dy: Any) -> Any:
    """For the calls that only move rows. The same call on ranks tells where each came from."""
    rank, size = call.place()
    rows = tf.concat([tf.shape(x), [1]], 0)[0]
    senders = call.other(call.kind, splits=call.splits, neighbors=call.neighbors)(
        tf.fill([rows], rank)
    )
    senders = senders if call.splits is None else senders[0]
    splits = tf.math.unsorted_segment_sum(tf.ones_like(senders), senders, size)
    back, _ = call.other(Kind.alltoall, splits=splits)(
        tf.gather(dy, tf.argsort(senders, stable=True))
    )
    origins = tf.range(tf.shape(back)[0]) % tf.maximum(rows, 1)
    return tf.reshape(tf.math.unsorted_segment_sum(back, origins, rows), tf.shape(x))


def _transposed(call: "Call") -> "Call":
    """The same call on the rows of the identity gives each peer its row of the weights."""
    rank, size = call.place()
    unit = tf.one_hot(rank, size, dtype=tf.float64)
    row = call.other(call.kind, neighbors=call.neighbors)(unit)
    column = call.other(Kind.alltoall)(row)
    return call.other(call.kind, neighbors=LateNeighbors(_reversed, [rank, row, column]))


def _reversed(rank: int, row: list[float], column: list[float]) -> Neighbors:
    sources = [(peer, weight) for peer, weight in enumerate(column) if weight and peer != rank]
    destinations = [(peer, 1.0) for peer, weight in enumerate(row) if weight and peer != rank]
    return Neighbors.given(row[rank], sources, destinations)
