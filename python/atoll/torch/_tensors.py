"""PyTorch's tensors, handed over through DLPack. Nothing links against PyTorch."""

import contextlib
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from atoll._arrays import DTYPES, RECYCLED_FROM, check_like
from atoll._core import recycled

SUPPORTED = frozenset(
    getattr(torch, name) for name in DTYPES.replace(",", "").split() if name != "and"
)


@functools.cache
def side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device, priority=-1)  # type: ignore[no-untyped-call]


class CudaLane:
    """A call in the background has a stream of its own, so that it runs beside the caller's."""

    def __init__(self, device: torch.device, background: bool) -> None:
        self.device = device
        self._callers = torch.cuda.current_stream(device)
        self._own = side_stream(device) if background else self._callers
        self.stream: int = self._own.cuda_stream
        self._catch_up()

    def _catch_up(self) -> None:
        if self._own is not self._callers:
            self._own.wait_stream(self._callers)

    @contextlib.contextmanager
    def allocating(self) -> Iterator[None]:
        # PyTorch hands out memory that work on the caller's stream may still be using.
        with torch.cuda.stream(self._callers):
            yield
        self._catch_up()


class Torch:
    def dense(self, x: torch.Tensor) -> torch.Tensor:
        if x.dtype not in SUPPORTED:
            raise TypeError(f"Atoll does not take {x.dtype}; it takes {DTYPES}")
        if x.layout is not torch.strided or x.is_nested or not (x.is_cpu or x.is_cuda):
            raise TypeError(
                f"Atoll takes dense tensors on the CPU or a CUDA device, not {x.layout} "
                f"on {x.device}"
            )
        return x if x.is_contiguous() and not x.is_neg() else x.detach().resolve_neg().contiguous()

    def shares(self, x: torch.Tensor, dense: torch.Tensor) -> bool:
        return False

    def export(self, dense: torch.Tensor) -> Any:
        # A wrapper, such as a DTensor, has a shape but no memory of its own.
        if not dense.data_ptr() and dense.numel():
            raise TypeError(f"Atoll takes plain tensors, not {type(dense).__name__}")
        return torch.to_dlpack(dense)  # type: ignore[attr-defined]

    def stream(self, dense: torch.Tensor) -> int:
        return torch.cuda.current_stream(dense.device).cuda_stream if dense.is_cuda else 0

    def lane(self, dense: torch.Tensor, background: bool) -> CudaLane | None:
        return CudaLane(dense.device, background) if dense.is_cuda else None

    def label(self, x: torch.Tensor) -> str:
        return "cuda" if x.is_cuda else "tensor"

    def empty(self, dense: torch.Tensor, shape: Sequence[int] | None = None) -> torch.Tensor:
        if dense.nbytes >= RECYCLED_FROM and dense.is_cpu:
            wanted = dense.shape if shape is None else shape
            if (size := math.prod(wanted) * dense.itemsize) >= RECYCLED_FROM:
                return torch.frombuffer(recycled(size), dtype=dense.dtype).resize_(wanted)
        return torch.empty_like(dense) if shape is None else dense.new_empty(shape)

    def present(self, result: Any, x: Any) -> Any:
        return result

    def check_out(self, out: Any, x: torch.Tensor) -> None:
        if out is x and x.is_contiguous():
            return
        if not isinstance(out, torch.Tensor):
            raise TypeError(f"out must be a tensor, not {type(out).__name__}")
        if out.device != x.device:
            raise ValueError(f"out is on {out.device}, and the input is on {x.device}")
        check_like(out, x, out.stride())

    def assign(self, out: torch.Tensor, result: torch.Tensor) -> None:
        with torch.no_grad():
            out.copy_(result)

    def touch(self, out: torch.Tensor) -> None:
        if not out.is_inference():
            torch.autograd.graph.increment_version(out)


TORCH = Torch()
