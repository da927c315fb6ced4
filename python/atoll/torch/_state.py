"""A module's tensors as the core sees them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from atoll._checkpoints import Exported
from atoll._core import Role
from atoll.errors import Error
from atoll.torch._tensors import SUPPORTED, TORCH

# Each tensor, and the dense form of it that the core has.
_Located = list[tuple[torch.Tensor, torch.Tensor]]

# What safetensors calls the dtypes that the core has only as bytes or as pairs.
_LABELS = {
    "complex64": "C64",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
    "uint16": "U16",
    "uint32": "U32",
    "uint64": "U64",
}


@dataclass
class _Entry:
    name: str
    role: Role
    # Modules replace their buffers, and users their parameters' data, so each round looks again.
    find: Callable[[], torch.Tensor]


def _identity(tensor: torch.Tensor) -> object:
    if tensor.layout is not torch.strided or not tensor.data_ptr():
        return id(tensor)
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


class ModelState:
    """What `state_dict()` would save, and any other tensor that the optimizers train. Tied tensors
    count once."""

    def __init__(
        self,
        model: torch.nn.Module,
        optimizers: Sequence[torch.optim.Optimizer],
        identity: Callable[[torch.Tensor], object] = _identity,
    ) -> None:
        self._optimizers = optimizers
        self._entries: list[_Entry] = []
        self._located: _Located = []
        self._located_buffers: _Located = []
        seen: dict[object, _Entry] = {}
        for entry in _walk(model, optimizers):
            tensor = entry.find()
            if torch.nn.parameter.is_lazy(tensor):
                raise ValueError(f"{entry.name} is lazy; run one batch through the model first")
            first = seen.setdefault(identity(tensor), entry)
            if first is entry:
                self._entries.append(entry)
            elif entry.role == Role.trained:
                first.role = Role.trained
        self._buffers = [entry for entry in self._entries if entry.role == Role.buffer]
        self._frozen = [entry for entry in self._entries if entry.role == Role.frozen]
        self.has_buffers = bool(self._buffers)
        self._optimized = list(map(id, _parameters(optimizers)))

    def names(self) -> list[tuple[str, Role]]:
        return [(entry.name, entry.role) for entry in self._entries]

    def exported(self, model: torch.nn.Module) -> list[Exported]:
        """Each tensor of `state_dict()`, which names a tied one more than once."""
        # Of parameters that share their memory, any has the values.
        names = {_identity(entry.find()): entry.name for entry in self._entries}
        exported = []
        for key, value in model.state_dict(keep_vars=True).items():
            if isinstance(value, torch.Tensor) and (source := names.get(_identity(value))):
                label = _LABELS.get(str(value.dtype).removeprefix("torch."), "")
                shape = list(value.shape) if label else None
                exported.append((_uncompiled(key), source, label, shape))
        return exported

    def trained(self) -> list[torch.Tensor]:
        return [entry.find() for entry in self._entries if entry.role == Role.trained]

    def check_roles(self) -> None:
        """Raises if something is trained now that was not when the run began."""
        if (optimized := list(map(id, _parameters(self._optimizers)))) != self._optimized:
            self._refuse_new_parameters(self.trained())
            self._optimized = optimized
        for entry in self._frozen:
            if entry.find().requires_grad:
                raise Error(
                    f"{entry.name} was frozen when the run began and is trained now, so the peers "
                    "would drift apart. Enter the run with it unfrozen, and freeze it after that"
                )

    def locate(self) -> list[tuple[Any, int]]:
        self.check_roles()
        self._refuse_new_parameters(self.trained())
        return self._export(self._entries, self._located)

    def locate_buffers(self) -> list[tuple[Any, int]]:
        return self._export(self._buffers, self._located_buffers)

    def _own_part(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor

    def _export(self, entries: list[_Entry], located: _Located) -> list[tuple[Any, int]]:
        located.clear()
        exported = []
        streams: dict[int, int] = {}
        for entry in entries:
            tensor = self._own_part(entry.find())
            if tensor.is_complex():
                tensor = torch.view_as_real(tensor.detach())
            elif tensor.dtype not in SUPPORTED and entry.role != Role.trained:
                tensor = tensor.detach().unsqueeze(-1).view(torch.uint8)
            try:
                dense = TORCH.dense(tensor)
                if (device := dense.get_device()) not in streams:
                    streams[device] = TORCH.stream(dense)
                exported.append((TORCH.export(dense), streams[device]))
            except TypeError as error:
                raise TypeError(f"{entry.name}: {error}") from None
            located.append((tensor, dense))
        return exported

    def _refuse_new_parameters(self, found: list[torch.Tensor]) -> None:
        known = set(map(id, found))
        others = [
            p for p in _parameters(self._optimizers) if id(p) not in known and p.requires_grad
        ]
        if others and not set(map(_identity, others)) <= set(map(_identity, found)):
            raise Error(
                "the optimizer has a parameter that it did not have when the run began, so the "
                "peers would drift apart. Leave the run, change the model, and start another"
            )

    def written(self) -> None:
        _write_back(self._located)
        torch.clear_autocast_cache()

    def buffers_written(self) -> None:
        _write_back(self._located_buffers)
        self._located.clear()


def _write_back(located: _Located) -> None:
    for tensor, dense in located:
        if dense is not tensor:
            # An expanded tensor takes a write only through one element of each repeated axis.
            once = tuple(slice(None) if stride else slice(1) for stride in tensor.stride())
            TORCH.assign(tensor.detach()[once], dense[once])
    located.clear()


def _uncompiled(path: str) -> str:
    """A peer that compiles its model, or recomputes its activations, has the same model as one that
    does not."""
    wrappers = "_orig_mod", "_checkpoint_wrapped_module"
    return ".".join(part for part in path.split(".") if part not in wrappers)


def _walk(model: torch.nn.Module, optimizers: Sequence[torch.optim.Optimizer]) -> Iterator[_Entry]:
    def role(parameter: torch.Tensor) -> Role:
        return Role.trained if parameter.requires_grad else Role.frozen

    saved = {id(value) for value in model.state_dict(keep_vars=True).values()}
    for path, module in model.named_modules():
        prefix = _uncompiled(f"{path}.").removeprefix(".")
        for key, parameter in module.named_parameters(recurse=False):
            yield _Entry(prefix + key, role(parameter), partial(getattr, module, key))
        for key, buffer in module.named_buffers(recurse=False):
            if id(buffer) in saved:
                yield _Entry(prefix + key, Role.buffer, partial(getattr, module, key))

    for index, parameter in enumerate(_parameters(optimizers)):
        yield _Entry(f"optimizer's parameter {index}", role(parameter), partial(_same, parameter))


def _parameters(optimizers: Sequence[torch.optim.Optimizer]) -> list[torch.Tensor]:
    return [p for one in optimizers for group in one.param_groups for p in group["params"]]


def _same(tensor: torch.Tensor) -> torch.Tensor:
    return tensor
