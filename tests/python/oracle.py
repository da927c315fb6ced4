"""What NumPy says that each operation gives, and arrays to try it on."""

import hashlib
from dataclasses import dataclass

import numpy as np
import torch

NUMPY_DTYPES = ["float16", "float32", "float64", "int8", "uint8", "int16", "int32", "int64", "bool"]
DTYPES = [*NUMPY_DTYPES, "bfloat16"]
OPS = {"sum": np.sum, "mean": np.mean, "min": np.min, "max": np.max, "prod": np.prod}
LAYOUTS = ["dense", "transposed", "sliced"]
ALGORITHMS = {
    "allreduce": ["auto", "one-hop", "direct", "ring", "halving", "two-level"],
    "broadcast": ["auto", "one-hop", "direct", "ring", "tree", "two-level"],
    "reduce": ["auto", "one-hop", "direct"],
    "reduce_scatter": ["auto", "direct"],
    "allgather": ["auto", "direct"],
    "alltoall": ["auto", "direct"],
    "send": ["auto"],
}
REDUCING = ["allreduce", "reduce", "reduce_scatter"]
# Of the largest value in a block, for each rounding.
ROUNDING = {"none": 0, "fp16": 2**-11, "bf16": 2**-8, "int8": 1 / 254, "int4": 1 / 14}


@dataclass(frozen=True)
class Case:
    kind: str
    arrays: tuple  # Of (dtype, shape). Several travel as a dict.
    op: str = "sum"
    algorithm: str = "auto"
    compression: str = "none"
    layout: int = 0
    root: int = 0
    background: bool = False
    in_place: bool = False
    ragged: bool = False


def values(case, rank, size):
    """Whole numbers as float64, so small that every order of summing is exact in every dtype."""
    random = np.random.default_rng([rank, len(case.arrays)])
    arrays = []
    for dtype, shape in case.arrays:
        if case.ragged and shape and case.kind in ("allgather", "alltoall"):
            shape = (shape[0] * (rank % 3) // 2 + rank // 2, *shape[1:])
        low, high = {"bool": (0, 2), "uint8": (0, 3)}.get(dtype, (-1, 3))
        arrays.append(random.integers(low, high, shape, "i1").astype("f8"))
    return arrays


def splits(case, rank, size):
    rows = len(values(case, rank, size)[0])
    cuts = np.sort(np.random.default_rng(rank).integers(0, rows + 1, size - 1))
    return np.diff([0, *cuts, rows]).tolist()


def cast(array, dtype):
    if dtype == "bfloat16":
        return torch.from_numpy(np.array(array, "f4")).bfloat16()
    return np.array(array if dtype.startswith("float") else array.astype("i8"), dtype)


def lay_out(array, layout):
    if LAYOUTS[layout] == "dense" or array.ndim == 0:
        return array
    module = torch if torch.is_tensor(array) else np
    if LAYOUTS[layout] == "sliced":
        return module.stack([array, array], -1)[..., 1]
    swapped = module.swapaxes(array, 0, -1)
    return module.swapaxes(swapped.contiguous() if module is torch else swapped.copy(), 0, -1)


def expect(case, rank, size):
    """Each array of this rank's result, in float64."""
    root = case.root % size
    uneven = case.ragged and len(case.arrays) == 1
    results = []
    for column in zip(*(values(case, other, size) for other in range(size)), strict=True):
        if case.kind in REDUCING:
            whole = OPS[case.op](np.stack(column), axis=0)
            scatter = case.kind == "reduce_scatter"
            results.append(np.array_split(whole, size)[rank] if scatter else whole)
        elif case.kind == "allgather":
            results.append(np.concatenate(column) if column[0].ndim else np.stack(column))
        elif case.kind == "alltoall":
            cuts = [np.cumsum(splits(case, r, size))[:-1] if uneven else size for r in range(size)]
            parts = [np.array_split(x, cut)[rank] for x, cut in zip(column, cuts, strict=True)]
            results.append(np.concatenate(parts))
        else:
            results.append(column[root if case.kind == "broadcast" else (rank - 1) % size])
    return None if case.kind == "reduce" and rank != root else results


def call(group, case, x):
    options = {"algorithm": case.algorithm, "compression": case.compression}
    if case.kind in REDUCING:
        options["op"] = case.op
    if case.kind in ("reduce", "broadcast"):
        options["root"] = case.root % group.size
    if case.in_place and case.kind in ("allreduce", "reduce", "broadcast"):
        options["out"] = x
    if case.kind == "alltoall" and case.ragged and len(case.arrays) == 1:
        options["splits"] = splits(case, group.rank, group.size)
    if case.kind == "send":
        options["to"] = (group.rank + 1) % group.size
        incoming = group.recv_async((group.rank - 1) % group.size) if case.background else None

    result = getattr(group, case.kind + "_async" * case.background)(x, **options)
    if case.background:
        result = result.wait()
    if case.kind == "send":
        return incoming.wait() if incoming else group.recv((group.rank - 1) % group.size)
    if "splits" in options:
        result, rows = result
        assert rows == [splits(case, r, group.size)[group.rank] for r in range(group.size)]
    assert result is None or (result is x) == ("out" in options)
    return result


def wide(array):
    return array.double().numpy() if torch.is_tensor(array) else array.astype("f8")


def check(group, case):
    """Makes the call, compares it with NumPy, and gives a digest of what all peers must share."""
    own = values(case, group.rank, group.size)
    layout = (case.layout * (group.rank + 1)) % len(LAYOUTS)
    arrays = [
        lay_out(cast(x, dtype), layout) for x, (dtype, _) in zip(own, case.arrays, strict=True)
    ]
    fused = len(arrays) != 1
    result = call(group, case, dict(enumerate(arrays)) if fused else arrays[0])

    expected = expect(case, group.rank, group.size)
    if result is None or not case.in_place:
        for array, before in zip(arrays, own, strict=True):
            np.testing.assert_array_equal(wide(array), before, f"{case} changed its input")
    assert (result is None) == (expected is None), case
    digest = hashlib.sha256()
    for index, want in enumerate(expected or []):
        got, dtype = result[index] if fused else result, case.arrays[index][0]
        assert (type(got), got.dtype) == (type(arrays[index]), arrays[index].dtype), case
        assert tuple(got.shape) == want.shape, case
        scale = 1 if case.kind not in REDUCING else group.size
        roundings = scale + 1 if case.kind in REDUCING else 1
        slack = 2 * scale * roundings * ROUNDING[case.compression] * ("float" in dtype)
        error = np.abs(wide(got) - wide(cast(want, dtype)))
        assert (error <= slack * (1 + np.abs(want) / 64)).all(), f"{case}: off by {error.max()}"
        digest.update(wide(got).tobytes())
    return digest.hexdigest() if case.kind in ("allreduce", "broadcast", "allgather") else ""
