"""What the peers of test_engines.py do to try an engine's own collectives."""

import itertools

import numpy as np

import atoll

COUNT = 3001
REDUCTIONS = {"sum": np.add, "min": np.minimum, "max": np.maximum, "prod": np.multiply}


def values(dtype, rank):
    """Integers that overflow; floats that hold NaN, and whose sums are exact in any order."""
    random = np.random.default_rng(rank)
    if np.issubdtype(dtype, np.integer):
        return random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, COUNT, dtype)
    x = random.integers(-1000, 1000, COUNT).astype(dtype)
    x[rank::100] = np.nan
    return x


def check_reductions(group):
    rank, size = group.rank, group.size
    for dtype, op in itertools.product(["f2", "f4", "f8", "i1", "i2", "i4", "i8"], REDUCTIONS):
        inputs = np.stack([values(dtype, k) for k in range(size)])
        with np.errstate(over="ignore"):
            wide = "f8" if dtype[0] == "f" else dtype
            right = REDUCTIONS[op].reduce(inputs, dtype=wide).astype(dtype)
        for call, options, expected in [
            ("allreduce", {}, right),
            ("reduce", {"root": 1}, right if rank == 1 else None),
            ("reduce_scatter", {}, np.array_split(right, size)[rank]),
        ]:
            try:
                result = getattr(group, call)(inputs[rank], op=op, algorithm="native", **options)
            except ValueError as error:
                assert "no collective of its own" in str(error)
                continue
            np.testing.assert_array_equal(result, expected, f"{call} {dtype} {op}")
            yield f"{call} {dtype} {op}"


def check_copies(group):
    rank, size = group.rank, group.size
    inputs = [values("i8", k) for k in range(size)]
    result = group.broadcast(inputs[rank], root=size - 1, algorithm="native")
    np.testing.assert_array_equal(result, inputs[-1])
    yield "broadcast"

    # Rank 0 gives nothing and gets nothing.
    parts = [x[: 100 * k] for k, x in enumerate(inputs)]
    result = group.allgather(parts[rank], algorithm="native")
    np.testing.assert_array_equal(result, np.concatenate(parts))
    yield "allgather"

    splits = [rank * k for k in range(size)]
    result, _ = group.alltoall(inputs[rank][: sum(splits)], splits, algorithm="native")
    shares = [x[k * sum(range(rank)) :][: k * rank] for k, x in enumerate(inputs)]
    np.testing.assert_array_equal(result, np.concatenate(shares))
    yield "alltoall"


def check_all(group):
    """On four peers, and then on three of them in reverse. Gives the calls that the engine took."""
    taken = [*check_reductions(group), *check_copies(group)]
    if (three := group.split(None if group.rank == 1 else 0, key=-group.rank)) is not None:
        assert [*check_reductions(three), *check_copies(three)] == taken
    group.barrier()
    return taken


def give_up_and_go_on(group):
    """One peer's call times out just as the others come, when some have begun it and some not."""
    x = np.ones(500_000, "f4")
    for timeout in (None, *np.geomspace(1e-5, 3e-3, 30)):
        group.barrier()
        try:
            group.allreduce(x, algorithm="native", timeout=None if group.rank else timeout)
        except (atoll.Timeout, atoll.PeerLost):
            assert timeout is not None
        group.heal()
        assert (group.allreduce(x, algorithm="native") == group.size).all()
    return group.size
