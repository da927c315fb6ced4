"""Keras on PyTorch, whose variables the core works on where they lie."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

import torch

from atoll.keras._backend import Backend, Inbox


class TorchInbox(Inbox):
    def give(self, gradients: Mapping[int, Any]) -> None:
        copies = {}
        for index, gradient in gradients.items():
            dense = gradient.detach().to_dense()
            copies[index] = BACKEND.zeros(self._variables[index]).copy_(dense)
        self._keep(copies)

    def apply(self, means: Mapping[int, Any], compiled: bool) -> None:
        with torch.no_grad():
            self._apply_tensors(means)


class TorchBackend(Backend):
    inbox = TorchInbox

    def read(self, variable: Any, last: Any) -> Any:
        value = variable.value.detach()
        if value.is_contiguous():
            return value
        return value.contiguous() if last is None else last.copy_(value)

    def write(self, variable: Any, dense: Any) -> None:
        if dense.data_ptr() != variable.value.data_ptr():
            variable.assign(dense)

    def zeros(self, variable: Any) -> Any:
        return torch.zeros_like(variable.value.detach(), memory_format=torch.contiguous_format)

    def without_gradients(self) -> contextlib.AbstractContextManager[object]:
        return torch.no_grad()

    def uncompiled(self, function: Callable[..., Any]) -> Any:
        return torch.compiler.disable(function)  # type: ignore[no-untyped-call]

    def through(self, collective: Callable[[list[Any]], list[Any]], tensors: list[Any]) -> Any:
        return collective([None if one is None else one.detach().to_dense() for one in tensors])


BACKEND = TorchBackend()
