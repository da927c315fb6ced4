"""Brings torch.distributed's ranks and Atoll's peers together, whichever came first."""

import atexit
import contextlib
import os
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, urlparse

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import FileStore, PrefixStore, Store, TCPStore

import atoll.group
from atoll.errors import Error, Mismatch
from atoll.group import Group, connect


def rendezvous(
    url: str, timeout: timedelta = timedelta(minutes=10)
) -> Iterator[tuple[Store, int, int]]:
    """Gives torch.distributed the ranks of Atoll's group."""
    group = connect(timeout=timeout.total_seconds())
    given = dict(parse_qsl(urlparse(url).query))
    rank, size = int(given.get("rank", group.rank)), int(given.get("world_size", group.size))
    _check_size(group, size)
    # Scripts choose their GPU by it, and `atoll launch` shows each peer only its own.
    local_rank = group.local_rank % (torch.cuda.device_count() or group.local_size)
    for name, value in {"RANK": rank, "WORLD_SIZE": size, "LOCAL_RANK": local_rank}.items():
        if os.environ.get("ATOLL_INVITE"):  # With none, a later connect() would go by them.
            os.environ.setdefault(name, str(value))
    yield _make_store(group), rank, size


def _make_store(group: Group) -> Store:
    """Only other back ends need one. PyTorch's TCP store would let anyone in, so this is a file."""
    folder = tempfile.mkdtemp(prefix="atoll-store-") if group.rank == 0 else None
    if folder is not None:
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
    folder = group.broadcast_object(folder)
    if group.allreduce(group.local_size == group.size and os.path.isdir(folder), "min"):
        return FileStore(os.path.join(folder, "store"), -1)
    return _NO_STORE


class _NoStore(Store):
    def _refuse(self, *_: Any, **__: Any) -> Any:
        raise dist.DistStoreError(
            "ranks that Atoll joins across hosts have no store, which other back ends need. "
            'Use the "atoll" back end for every group, or start them with torchrun'
        )

    set = get = add = wait = check = compare_set = delete_key = num_keys = _refuse


# PyTorch holds only the C++ half of a store.
_NO_STORE = _NoStore()


def join(store: Store, rank: int, size: int, timeout: timedelta) -> tuple[Group, bool]:
    """Gives the group of these ranks, and whether it was opened only for them."""
    own = getattr(atoll.group._spawned, "group", None) or atoll.group._open
    is_new = (own is None or own._core.closed) and not os.environ.get("ATOLL_INVITE")
    with _as_job(store, rank, size) if is_new else contextlib.nullcontext():
        group = connect(timeout=timeout.total_seconds())
    _check_size(group, size)
    ranks = group.allgather(rank, timeout=timeout.total_seconds()).tolist()
    if sorted(ranks) != list(range(size)):
        raise Mismatch(f"the peers gave torch.distributed the ranks {ranks}; each needs its own")
    if ranks != sorted(ranks):
        return group.subgroup(map(ranks.index, range(size)), "torch.distributed"), is_new
    return group, is_new


def _check_size(group: Group, size: int) -> None:
    if group.size != size:
        raise Mismatch(
            f"torch.distributed has {size} ranks, and this process's Atoll group has {group.size} "
            "peers. They must be the same processes; `atoll serve --peers N` waits for N"
        )


@contextlib.contextmanager
def _as_job(store: Store, rank: int, size: int) -> Iterator[None]:
    """Inside it, connect() takes the ranks for a job of torchrun's, however they were started."""
    variables = {}
    if (os.environ.get("RANK"), os.environ.get("WORLD_SIZE")) != (str(rank), str(size)) or not (
        os.environ.get("MASTER_ADDR") and os.environ.get("LOCAL_WORLD_SIZE")
    ):
        variables = _describe_job(store, rank, size)
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in before.items():
            os.environ.pop(name) if value is None else os.environ.update({name: value})


def _describe_job(store: Store, rank: int, size: int) -> dict[str, str]:
    # Processes are on one host if they share a kernel and its network.
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    host = f"{boot} {os.readlink('/proc/self/ns/net')}"
    # A store may outlive a job's first start, and its keys with it.
    start = (store.add("starts", 1) - 1) // size
    if rank == 0:
        store.set(f"{start}/id", secrets.token_hex(8))
    store.set(f"{start}/host-{rank}", host)
    hosts = [store.get(f"{start}/host-{other}").decode() for other in range(size)]
    address, port = ("127.0.0.1", 1) if hosts.count(host) == size else _address_of(store)
    return {
        "RANK": str(rank),
        "WORLD_SIZE": str(size),
        "LOCAL_WORLD_SIZE": str(hosts.count(host)),
        "GROUP_RANK": str(hosts.index(host)),
        "MASTER_ADDR": address,  # On one host nothing dials it.
        "MASTER_PORT": str(port),
        "TORCHELASTIC_RUN_ID": store.get(f"{start}/id").decode(),
    }


def _address_of(store: Store) -> tuple[str, int]:
    while isinstance(store, PrefixStore):
        store = store.underlying_store
    if not isinstance(store, TCPStore):
        raise Error(
            f"ranks on several hosts cannot find each other through a {type(store).__name__}; "
            "use env:// or tcp://, or give them an invite"
        )
    return store.host, store.port
