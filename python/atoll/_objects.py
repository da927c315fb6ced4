"""Plain Python objects as bytes, for `broadcast_object` and `allgather_object`."""

from __future__ import annotations

import json
from typing import TYPE_CHECKING, Any

import numpy as np

from atoll._packing import Unpacker, pack
from atoll.errors import Error

if TYPE_CHECKING:
    from atoll.group import Group


def broadcast(group: Group, obj: object, root: int, timeout: float | None) -> Any:
    data, error = _try_to_encode(obj) if group.rank == root else (np.empty(0, np.uint8), None)
    length = group.broadcast(len(data), root, timeout=timeout)
    if length == 0:
        raise error or Error(f"the object of rank {root} cannot be sent")
    if group.rank != root:
        data = np.empty(length, np.uint8)
    group.broadcast(data, root, out=data, timeout=timeout)
    return obj if group.rank == root else _decode(data)


def allgather(group: Group, obj: object, timeout: float | None) -> list[Any]:
    data, error = _try_to_encode(obj)
    lengths, joined = group.allgather([len(data), data], timeout=timeout)
    if not lengths.all():
        raise error or Error(f"the object of rank {lengths.argmin()} cannot be sent")
    return [_decode(part) for part in np.split(joined, np.cumsum(lengths)[:-1])]


def _try_to_encode(obj: object) -> tuple[Any, TypeError | None]:
    """A peer that fails still makes the call, with no bytes, so that the others do not wait."""
    arrays: Any
    try:
        form, _, arrays = pack(obj, "the object")
    except TypeError as error:
        return np.empty(0, np.uint8), error
    specs = [(str(array.dtype).removeprefix("torch."), array.shape) for array in arrays]
    head = np.frombuffer(json.dumps([form, specs]).encode() + b"\0", np.uint8)
    return np.concatenate([head, *map(_bytes_of, arrays)]), None


def _bytes_of(dense: Any) -> Any:
    """On the host, a view."""
    if isinstance(dense, np.ndarray):
        return dense.reshape(-1).view(np.uint8)
    import torch

    return dense.cpu().as_strided([dense.numel()], [1]).view(torch.uint8).numpy()


def _decode(data: Any) -> Any:
    unpacker = Unpacker(to_gpu=True)
    start = int(data.argmin()) + 1
    try:
        form, specs = json.loads(data[: start - 1].tobytes())
        unpacker.allocate(specs, form.encode(), None)
        for room in map(_bytes_of, unpacker.arrays):
            room[:] = data[start : start + len(room)]
            start += len(room)
    except (ValueError, TypeError, AttributeError, RuntimeError, MemoryError) as error:
        raise Error(f"the object has a form that Python cannot read: {error}") from None
    return unpacker.result()
