"""Atoll as a back end of torch.distributed: `init_process_group("atoll")`."""

import functools
import weakref
import zlib
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import Backend as BackendBase
from torch.distributed import ReduceOp

from atoll._core import Kind
from atoll.errors import Error
from atoll.group import Group, connect
from atoll.torch._inbox import AnySource, AnySourceWork, Inbox
from atoll.torch._rendezvous import join
from atoll.torch._tensors import SUPPORTED
from atoll.torch._work import Waiter, Work, as_backend_error

if not hasattr(dist, "BackendBase"):
    raise ImportError(
        f'PyTorch {torch.__version__} takes no back end in Python; "atoll" needs a later one'
    )

Tensors = list[Tensor]
Finish = Callable[[Any], object]
# As with NCCL, a call that is not async is over when it returns, and gives none.
Result = Work | None

# Reading an op's own name takes longer than a small collective.
_NAMES = {op: name for name, op in ReduceOp.RedOpType.__members__.items()}
_OPS = {"SUM": "sum", "AVG": "mean", "PRODUCT": "prod", "MIN": "min", "MAX": "max"}
_BITWISE = {"BAND": torch.bitwise_and, "BOR": torch.bitwise_or, "BXOR": torch.bitwise_xor}
_BY_WIDTH = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def register() -> None:
    """PyTorch calls it, as an entry point, when a script first names the back end."""
    dist.Backend.register_backend("atoll", _create, extended_api=True, devices=["cpu", "cuda"])


def _create(given: Any, options: object) -> "Backend":
    if options is not None:
        raise ValueError('the "atoll" back end takes no pg_options')
    ranks = list(given.global_ranks_in_group)
    with as_backend_error():
        if ranks and (world := _world()) is not None:
            group = world.group.subgroup(ranks, given.group_id)
            return Backend(group, given.group_id, given.timeout, world.waiter)
        if ranks and ranks != list(range(dist.get_world_size())):
            raise Error('a group of only some ranks needs an "atoll" group of all of them first')
        group, is_new = join(given.store, given.group_rank, given.group_size, given.timeout)
    return Backend(group, given.group_id, given.timeout, None, connect() if is_new else None)


def _world() -> "Backend | None":
    """The back end whose ranks are the global ones."""
    for process_group in dist.distributed_c10d._world.pg_map:
        for device in process_group._device_types:
            backend = process_group._get_backend(device)
            if isinstance(backend, Backend) and backend.is_world:
                return backend
    return None


class Backend(BackendBase):
    """The calls of one process group, which PyTorch's ProcessGroup hands on to it."""

    def __init__(
        self,
        group: Group,
        name: str,
        timeout: timedelta,
        waiter: Waiter | None,
        opened: Group | None = None,
    ) -> None:
        """A subgroup shares the world's `waiter`. The group that was `opened` ends with this."""
        super().__init__(group.rank, group.size)
        self.group = group
        self.is_world = waiter is None
        self.waiter = waiter or Waiter()
        self._opened = opened
        self._options = BackendBase.Options("atoll", timeout)
        # Subgroups share their peers' messages, and so does the user's own Atoll group.
        self._tags = (1 << 30 | zlib.crc32(name.encode()) >> 2) << 32
        self._inbox = Inbox()
        self._collectives = 0
        self._works: weakref.WeakSet[Work] = weakref.WeakSet()

    def getBackendName(self) -> str:
        return "atoll"

    @property
    def options(self) -> Any:
        return self._options

    def set_timeout(self, timeout: timedelta) -> None:
        self._options._timeout = timeout

    def _set_sequence_number_for_group(self) -> None:
        """All ranks count from 0."""

    def _get_sequence_number_for_group(self) -> int:
        return self._collectives

    def abort(self) -> None:
        for work in list(self._works):
            work.cancel()
        self.shutdown()

    def shutdown(self) -> None:
        if self.is_world:
            self.waiter.close()
        if self._opened is not None:
            self._opened.close()

    def allreduce(self, tensors: Tensors, opts: Any) -> Result:
        if tensors[0].is_sparse:
            return self.allreduce_sparse(tensors, opts)
        outs = [_numbers(tensor) for tensor in tensors]
        if (fold := _BITWISE.get(_NAMES[opts.reduceOp.op])) is not None:

            def combine(stacks: Tensors) -> None:
                _write(outs, [functools.reduce(fold, stack) for stack in stacks])

            stacked = [out[None] for out in outs]
            return self._reshape(Kind.allgather, opts, tensors, stacked, combine)
        inputs, op, divide = self._reduction(outs, opts)
        x, out = (inputs[0], outs[0]) if len(outs) == 1 else (inputs, outs)
        return self._call(Kind.allreduce, opts, tensors, x, out, op, finish=lambda _: divide(outs))

    allreduce_coalesced = allreduce

    def allreduce_sparse(self, tensors: Tensors, opts: Any) -> Result:
        if opts.reduceOp.op != ReduceOp.SUM:
            raise ValueError("sparse tensors can only be summed")
        (tensor,) = tensors
        own = tensor.detach().coalesce()

        def add_up(parts: Tensors) -> None:
            total = torch.sparse_coo_tensor(parts[0].T, parts[1], own.shape, check_invariants=True)
            tensor.copy_(total.coalesce())

        entries = [own.indices().T, own.values()]
        return self._reshape(Kind.allgather, opts, tensors, entries, add_up)

    def reduce(self, tensors: Tensors, opts: Any) -> Result:
        outs = [_numbers(tensor) for tensor in tensors]
        inputs, op, divide = self._reduction(outs, opts)
        finish = (lambda _: divide(outs)) if self.rank() == opts.rootRank else None
        return self._call(Kind.reduce, opts, tensors, inputs, outs, op, opts.rootRank, finish)

    def broadcast(self, tensors: Tensors, opts: Any) -> Result:
        (x,) = map(_bits, tensors)
        return self._call(Kind.broadcast, opts, tensors, x, x, "sum", opts.rootRank)

    def allgather(self, outputs: list[Tensors], inputs: Tensors, opts: Any) -> Result:
        (slots,), (tensor,) = outputs, inputs
        self._one_for_each(slots)
        return self._reshape(Kind.allgather, opts, slots, _flat(tensor), _spread_over(slots))

    def allgather_coalesced(self, outputs: list[Tensors], inputs: Tensors, opts: Any) -> Result:
        self._one_for_each(outputs)

        def spread(joined: Tensors) -> None:
            for slots, one in zip(zip(*outputs, strict=True), joined, strict=True):
                _spread_over(slots)(one)

        every = [slot for slots in outputs for slot in slots]
        return self._reshape(Kind.allgather, opts, every, [*map(_flat, inputs)], spread)

    def all_gather_single(self, output: Tensor, tensor: Tensor, opts: Any) -> Result:
        return self.all_gather_single_coalesced([output], [tensor], opts)

    def all_gather_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any) -> Result:
        return self._fill(Kind.allgather, opts, outputs, [*map(_flat, inputs)])

    def reduce_scatter_single(self, output: Tensor, tensor: Tensor, opts: Any) -> Result:
        return self.reduce_scatter_single_coalesced([output], [tensor], opts)

    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any
    ) -> Result:
        for output, tensor in zip(outputs, inputs, strict=True):
            if tensor.numel() != output.numel() * self.size():
                raise ValueError(
                    f"the input has {tensor.numel()} elements, and needs {output.numel()} for "
                    f"each of {self.size()} ranks"
                )
        flat, op, divide = self._reduction([_numbers(one).reshape(-1) for one in inputs], opts)
        return self._fill(Kind.reduce_scatter, opts, outputs, flat, op, then=divide)

    def reduce_scatter(self, outputs: Tensors, inputs: list[Tensors], opts: Any) -> Result:
        (output,), (parts,) = outputs, inputs
        self._one_for_each(parts)
        flat = [_numbers(part).reshape(-1) for part in parts]
        if len({len(part) for part in flat}) == 1:
            return self.reduce_scatter_single(output, torch.cat(flat), opts)
        flat, op, divide = self._reduction(flat, opts)

        def keep_own(sums: Tensors) -> None:
            _write(outputs, [sums[self.rank()]])
            divide([output.data])

        return self._call(Kind.allreduce, opts, outputs, flat, None, op, finish=keep_own)

    def all_to_all_single(
        self, output: Tensor, tensor: Tensor, _: list[int], rows: list[int], opts: Any
    ) -> Result:
        if not rows and len(tensor) % self.size():
            raise ValueError(f"{len(tensor)} rows do not divide among {self.size()} ranks")
        flat = _flat(tensor)
        row = len(flat) // max(len(tensor), 1)
        splits = [row * count for count in rows or [len(tensor) // self.size()] * self.size()]
        return self._fill(Kind.alltoall, opts, [output], [flat], splits=splits)

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any) -> Result:
        self._one_for_each(inputs)
        return self._deal(opts, outputs, dict(enumerate(inputs)), inputs[0])

    def gather(self, outputs: list[Tensors], inputs: Tensors, opts: Any) -> Result:
        return self._deal(opts, outputs[0] if outputs else [], {opts.rootRank: inputs[0]}, *inputs)

    def gather_single(self, output: Tensor, tensor: Tensor, opts: Any) -> Result:
        outputs = [output] if self.rank() == opts.rootRank else []
        return self._deal(opts, outputs, {opts.rootRank: tensor}, tensor)

    def scatter(self, outputs: Tensors, inputs: list[Tensors], opts: Any) -> Result:
        if inputs:
            self._one_for_each(inputs[0])
        return self._deal(opts, outputs, dict(enumerate(inputs[0] if inputs else [])), *outputs)

    def barrier(self, opts: Any) -> Work:
        with as_backend_error():
            return self._work(self.group.barrier_async(timeout=self._seconds(opts)), [], None)

    def monitored_barrier(self, opts: Any, wait_all_ranks: bool = False) -> None:
        """Any call that times out names the ranks that it waited for."""
        self.barrier(opts).wait()

    def send(self, tensors: Tensors, to: int, tag: int) -> Work:
        (flat,) = map(_flat, tensors)
        with as_backend_error():
            handle = self.group.send_async(flat, to, self._tag(tag), timeout=self._seconds())
        return self._keep(Work(handle, tensors, None, None))

    def recv(self, tensors: Tensors, source: int, tag: int) -> Work:
        (out,) = map(_bits, tensors)
        if (held := self._inbox.take(source, self._tag(tag))) is not None:
            _write(tensors, [held])
            return Work(None, tensors, None, None)
        into = out.view(-1) if out.is_contiguous() else None
        with as_backend_error():
            handle = self.group.recv_async(
                source, self._tag(tag), out=into, timeout=self._seconds()
            )
        return self._keep(Work(handle, tensors, _spread_over(tensors), None))

    def recv_anysource(self, tensors: Tensors, tag: int) -> Work:
        pending = AnySource(self.group, self._inbox, self._tag(tag), self._seconds())
        return self._keep(AnySourceWork(pending, tensors, _spread_over(tensors)))

    def _tag(self, tag: int) -> int:
        return self._tags | tag & 0xFFFF_FFFF

    def _seconds(self, opts: Any = None) -> float:
        own = opts.timeout.total_seconds() if opts is not None else 0
        return float(own if own > 0 else self._options._timeout.total_seconds())

    def _one_for_each(self, items: Sequence[object]) -> None:
        if len(items) != self.size():
            raise ValueError(f"the list has {len(items)} entries, for {self.size()} ranks")

    def _reduction(
        self, inputs: Tensors, opts: Any
    ) -> tuple[Tensors, str, Callable[[Tensors], None]]:
        """The inputs and the op for the core, and what remains to be done to its results."""
        name = _NAMES[opts.reduceOp.op]
        if name == "PREMUL_SUM":
            return [tensor * opts.reduceOp.factor for tensor in inputs], "sum", _leave
        if name not in _OPS:
            raise ValueError(f"only all_reduce takes ReduceOp.{name}")
        if name != "AVG" or inputs[0].is_floating_point():
            return inputs, _OPS[name], _leave

        def divide(sums: Tensors) -> None:  # As NCCL does. The core has no mean of integers.
            for total in sums:
                total.div_(self.size(), rounding_mode="trunc")

        return inputs, "sum", divide

    def _call(
        self,
        kind: Kind,
        opts: Any,
        outputs: Tensors,
        x: Any,
        out: Any,
        op: str,
        root: int = 0,
        finish: Finish | None = None,
    ) -> Result:
        options = {"timeout": self._seconds(opts)}
        with as_backend_error():
            call = self.group._calls.elementwise(kind, opts.asyncOp, options, x, out, op, root)
        return self._conclude(opts, call, outputs, finish)

    def _reshape(
        self, kind: Kind, opts: Any, outputs: Tensors, x: Any, finish: Finish, **how: Any
    ) -> Result:
        options = {"timeout": self._seconds(opts)}
        with as_backend_error():
            call = self.group._calls.reshaping(kind, opts.asyncOp, options, x, **how)
        return self._conclude(opts, call, outputs, finish)

    def _fill(
        self,
        kind: Kind,
        opts: Any,
        outputs: Tensors,
        inputs: Tensors,
        op: str = "sum",
        splits: list[int] | None = None,
        then: Callable[[Tensors], None] | None = None,
    ) -> Result:
        """A call whose results go straight to the outputs, where those are dense."""
        outs = [_bits(output) for output in outputs]
        # FSDP gathers from a slice of the output.
        stores = {out.untyped_storage().data_ptr() for out in outs}
        inputs = [x.clone() if x.untyped_storage().data_ptr() in stores else x for x in inputs]
        into = [out.view(-1) if out.is_contiguous() else None for out in outs]

        def finish(results: Any) -> None:
            _write(outs, results if splits is None else results[0])
            (then or _leave)(outs)

        return self._reshape(kind, opts, outputs, inputs, finish, op=op, splits=splits, into=into)

    def _deal(self, opts: Any, outputs: Tensors, parts: dict[int, Tensor], like: Tensor) -> Result:
        """Sends each part to its rank, and spreads what comes over the outputs."""
        if not set(parts) <= set(range(self.size())):
            raise ValueError(f"a group of {self.size()} has no rank {max(parts, key=abs)}")
        nothing = _flat(like)[:0]
        flat = [_flat(parts[rank]) if rank in parts else nothing for rank in range(self.size())]
        spread, splits = _spread_over(outputs), [len(part) for part in flat]
        return self._reshape(
            Kind.alltoall, opts, outputs, torch.cat(flat), lambda got: spread(got[0]), splits=splits
        )

    def _conclude(self, opts: Any, call: Any, outputs: Tensors, finish: Finish | None) -> Result:
        self._collectives += 1
        if opts.asyncOp:
            return self._work(call, outputs, finish)
        if finish is not None:
            with torch.no_grad():
                finish(call)
        return None

    def _work(self, handle: Any, outputs: Tensors, finish: Finish | None) -> Work:
        return self._keep(Work(handle, outputs, finish, self.waiter))

    def _keep(self, work: Work) -> Work:
        self._works.add(work)
        return work


def _leave(_: Tensors) -> None:
    pass


def _numbers(tensor: Tensor) -> Tensor:
    """Its memory, as real numbers. As with PyTorch's back ends, autograd sees no write to it."""
    return torch.view_as_real(tensor.data) if tensor.is_complex() else tensor.data


def _bits(tensor: Tensor) -> Tensor:
    """The same in a dtype that the core can move, if not add."""
    numbers = _numbers(tensor)
    return numbers if numbers.dtype in SUPPORTED else numbers.view(_BY_WIDTH[numbers.itemsize])


def _flat(tensor: Tensor) -> Tensor:
    return _bits(tensor).reshape(-1)


def _write(outputs: Sequence[Tensor], results: Sequence[Tensor]) -> None:
    for out, result in zip(map(_bits, outputs), results, strict=True):
        if out.numel() != result.numel() or out.dtype != result.dtype:
            raise ValueError(
                f"the output has {out.numel()} elements of {out.dtype}, and the result "
                f"{result.numel()} of {result.dtype}"
            )
        if out.data_ptr() != result.data_ptr():
            out.copy_(result.view(out.shape))


def _spread_over(outputs: Sequence[Tensor]) -> Finish:
    def spread(joined: Tensor) -> None:
        counts = [_bits(output).numel() for output in outputs]
        if sum(counts) != len(joined):
            raise ValueError(f"the outputs have {sum(counts)} elements, and {len(joined)} came")
        _write(outputs, torch.split(joined, counts) if counts else [])

    return spread
