"""A model's gradients as the core sees them."""

import contextlib
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch

from atoll import _core
from atoll._messages import Wanted
from atoll.torch._tensors import TORCH


def sparse_among(model: torch.nn.Module, parameters: Sequence[torch.Tensor]) -> list[int]:
    """The tables of sparse embeddings. One that is tied to another layer gets dense gradients."""
    uses = Counter(id(p) for module in model.modules() for p in module.parameters(recurse=False))
    sparse = Counter(
        id(module.weight)
        for module in model.modules()
        if isinstance(module, torch.nn.Embedding | torch.nn.EmbeddingBag) and module.sparse
    )
    return [index for index, p in enumerate(parameters) if 0 < sparse[id(p)] == uses[id(p)]]


def _users(tensor: torch.Tensor) -> int:
    return torch._C._storage_Use_Count(tensor.untyped_storage()._cdata)


class Gradients:
    """Gives a step's gradients to the core, and puts their means in their place."""

    def __init__(
        self, core: _core.DataParallel, parameters: list[torch.Tensor], sparse: list[int]
    ) -> None:
        self._core = core
        self._parameters = parameters
        self._sparse = sparse
        self._is_sparse = frozenset(sparse)
        self._on_gpu = parameters[0].is_cuda
        self._rooms: dict[int, tuple[torch.Tensor, int]] = {}
        self._clear()

    def _clear(self) -> None:
        self.given: dict[int, torch.Tensor | None] = {}
        self._copies: dict[int, torch.Tensor] = {}
        self._streams: set[torch.cuda.Stream] = set()
        self._means: dict[int, torch.Tensor] = {}
        self._borrowed: list[object] = []
        self._gathered: list[list[torch.Tensor]] = []

    def give(self, index: int, computed: bool = False) -> None:
        """`computed` says that a backward pass has just written it."""
        parameter = self._parameters[index]
        gradient = self.given[index] = parameter.grad
        rows = None
        if index in self._is_sparse:
            rows, values = _rows_of(gradient, parameter)
        else:
            values = self._dense(index, gradient, parameter)
        self._borrowed.append((rows, values, self._means.pop(index, None)))
        # Nobody can be holding on to a gradient that this pass has made, so it may be replaced.
        mean = 0
        if computed and values is gradient and values._version == 0 and not values.requires_grad:
            mean = self._room_for(index, values).data_ptr()
        stream = 0
        if self._on_gpu:
            self._streams.add(torch.cuda.current_stream(parameter.device))
            stream = TORCH.stream(values)
        self._core.ready(
            index,
            torch.to_dlpack(values),  # type: ignore[attr-defined]
            None if rows is None else TORCH.export(rows),
            stream,
            gradient is not None,
            mean,
        )

    def _room_for(self, index: int, gradient: torch.Tensor) -> torch.Tensor:
        """The last step's, unless something still refers to it."""
        room, unshared = self._rooms.get(index, (None, 0))
        if room is None or _users(room) != unshared:
            room = torch.empty_like(gradient, requires_grad=False)
            self._rooms[index] = room, _users(room)
        self._means[index] = room
        return room

    def _dense(self, index: int, gradient: torch.Tensor | None, like: torch.Tensor) -> torch.Tensor:
        if gradient is None:
            values = torch.zeros_like(like, memory_format=torch.contiguous_format)
        elif gradient.is_sparse or not gradient.is_contiguous() or gradient.is_conj():
            values = gradient.detach().to_dense().resolve_conj().contiguous()
        else:
            values = gradient
        if values is not gradient:
            self._copies[index] = values
        elif self._copies:
            self._copies.pop(index, None)
        return torch.view_as_real(values.detach()) if values.is_complex() else values

    def average(self, settings: str) -> None:
        """Gives those that no hook has, or that have been replaced since."""
        for index, parameter in enumerate(self._parameters):
            if self.given.get(index, self) is not parameter.grad:
                self.give(index)
        self._lane = TORCH.lane(self._parameters[0], False) if self._sparse else None
        averaged = self._core.average(settings, self._allocate)
        for stream in self._streams:
            torch.cuda.current_stream(stream.device).wait_stream(stream)
        for index, mean in self._means.items() if not averaged.in_place else ():
            self._parameters[index].grad = mean.detach()
        if averaged.usable and (self._copies or self._sparse):
            self._write_back(averaged)
        for index in averaged.unused if averaged.usable else range(len(self._parameters)):
            self._parameters[index].grad = None
        self._clear()

    def _allocate(self, wanted: Wanted, *_: object) -> tuple[list[Any], int]:
        with self._lane.allocating() if self._lane else contextlib.nullcontext():
            device = self._parameters[0].device
            pair = [torch.empty(s, dtype=getattr(torch, d), device=device) for d, s in wanted]
        self._gathered.append(pair)
        return [TORCH.export(tensor) for tensor in pair], self._lane.stream if self._lane else 0

    @torch.no_grad()
    def _write_back(self, averaged: _core.Averaged) -> None:
        unused = set(averaged.unused)
        means = dict(self._copies)
        # Each attempt gathers anew, and the last is the one that counts.
        gathered = self._gathered[len(self._gathered) - len(self._sparse) :]
        for index, (rows, values), counts in zip(
            self._sparse, gathered, averaged.rows, strict=True
        ):
            for part, share in zip(torch.split(values, counts), averaged.shares, strict=True):
                part.mul_(share)
            shape = self._parameters[index].shape
            means[index] = torch.sparse_coo_tensor(
                rows[None], values, shape, check_invariants=False
            )

        for index, mean in means.items():
            parameter = self._parameters[index]
            if index in unused:
                continue
            if mean.is_sparse:
                parameter.grad = mean.coalesce()
            elif parameter.grad is None:
                parameter.grad = torch.empty_like(parameter).copy_(mean)
            elif parameter.grad.is_sparse:
                parameter.grad = mean.to_sparse(parameter.grad.sparse_dim())
            else:
                parameter.grad.copy_(mean)


def _rows_of(
    gradient: torch.Tensor | None, like: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    if gradient is None:
        return like.new_empty(0, dtype=torch.int64), like.new_empty(0, *like.shape[1:])
    if not gradient.is_sparse or gradient.sparse_dim() != 1:
        gradient = gradient.to_dense().to_sparse(1)
    gradient = gradient.detach().coalesce()
    return gradient.indices()[0].contiguous(), gradient.values().contiguous()
