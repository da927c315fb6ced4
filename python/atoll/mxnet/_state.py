"""A Gluon block's parameters, and its trainer's state, as the core sees them."""

from typing import Any

import mxnet as mx

from atoll._checkpoints import Exported
from atoll._core import Role
from atoll._messages import Wanted
from atoll._packing import Packed, Unpacker, pack
from atoll.errors import Error, Mismatch
from atoll.mxnet._arrays import MXNET

# An imported symbol does not mark its statistics as such.
_STATISTICS = ("running_mean", "running_var", "moving_mean", "moving_var")
# What an optimizer's step depends on beside its arrays and counts. Nadam has the last.
_SETTINGS = ("lr", "rescale_grad", "num_update", "m_schedule")


class Views:
    """Arrays that the core is about to write to."""

    def __init__(self) -> None:
        self._views: list[Any] = []
        self._copies: list[tuple[Any, Any]] = []

    def add(self, array: Any) -> Any:
        self._views.append(view := MXNET.dense(array))
        if not MXNET.shares(array, view):
            self._copies.append((array, view))
        return MXNET.export(view)

    def written(self) -> None:
        for array, view in self._copies:
            MXNET.assign(array, view)


class ModelState:
    """Parameters go by their place in the block, as in `save_parameters`. Their own names hold a
    count of the layers that the process has made. A shared one counts once."""

    def __init__(self, net: Any, trainer: Any) -> None:
        self._placed: dict[str, Any] = net._collect_params_with_prefix()
        self._names: dict[Any, str] = {}
        for name, parameter in self._placed.items():
            self._names.setdefault(parameter, name)
        for parameter in [*net.collect_params().values(), *trainer._params]:
            self._names.setdefault(parameter, f"parameter {len(self._names)}")
        for parameter, name in self._names.items():
            _check(name, parameter)
        optimized = set(trainer._params)
        self._roles = {one: _role(one, one in optimized) for one in self._names}
        self.trained = [one for one, role in self._roles.items() if role == Role.trained]
        self.buffers = [one for one, role in self._roles.items() if role == Role.buffer]
        self._idle = [one for one in trainer._params if self._roles[one] != Role.trained]
        if not self.trained:
            raise ValueError("no parameter of the trainer's has a gradient, so none is trained")
        self._views = Views()

    def name_of(self, parameter: Any) -> str:
        return self._names[parameter]

    def names(self) -> list[tuple[str, Role]]:
        return [(name, self._roles[one]) for one, name in self._names.items()]

    def exported(self) -> list[Exported]:
        others = {name: one for one, name in self._names.items() if name not in self._placed}
        return [(key, self._names[one], "", None) for key, one in (self._placed | others).items()]

    def check_roles(self) -> None:
        for parameter in self._idle:
            if parameter.grad_req != "null":
                raise Error(
                    f"{self._names[parameter]} was frozen when the run began and is trained now, "
                    "so the peers would drift apart. Enter the run with it unfrozen"
                )

    def locate(self) -> list[tuple[Any, int]]:
        self._views = Views()
        return [(self._views.add(array_of(one)), 0) for one in self._names]

    def written(self) -> None:
        self._views.written()


def array_of(parameter: Any) -> Any:
    return parameter.list_data()[0]


def _check(name: str, parameter: Any) -> None:
    if parameter._data is None:
        raise ValueError(
            f"{name} has no values yet; initialize the block and run one batch through it first"
        )
    if len(parameter._data) > 1:
        raise ValueError(f"{name} is on several devices; start one peer for each device")
    if parameter._stype != "default":
        raise TypeError(f"{name} is stored as {parameter._stype}, and Atoll needs it dense")


def _role(parameter: Any, optimized: bool) -> Role:
    if optimized and parameter.grad_req != "null":
        return Role.trained
    changes = not parameter._differentiable or parameter.name.endswith(_STATISTICS)
    return Role.buffer if changes else Role.frozen


class Handover:
    """The optimizer's state, for a newcomer or a checkpoint. Gluon's own way is a pickle."""

    def __init__(self, trainer: Any, model: ModelState) -> None:
        self._trainer = trainer
        self._indices = {model.name_of(one): i for i, one in enumerate(trainer._params)}
        self._unpacker = Unpacker()
        self.start: int = trainer._optimizer.num_update
        """Where the schedule stood at the run's step 0."""

    def _parts(self) -> tuple[Any, Any, dict[int, int]]:
        optimizer = self._trainer._optimizer
        optimizer._set_current_context(self._trainer._contexts[0].device_id)
        return optimizer, self._trainer._updaters[0], optimizer._index_update_count

    def _by_name(self, values: dict[int, Any]) -> dict[str, Any]:
        return {name: values[index] for name, index in self._indices.items() if index in values}

    def _kind(self) -> str:
        kinds = type(self._trainer._optimizer).__mro__
        return str(next(kind for kind in kinds if kind.__module__.startswith("mxnet.")).__name__)

    def save(self) -> Packed:
        optimizer, updater, counts = self._parts()
        state = {
            "kind": self._kind(),
            "start": self.start,
            "settings": {key: vars(optimizer)[key] for key in _SETTINGS if key in vars(optimizer)},
            "counts": self._by_name(counts),
            "states": _mapped(self._by_name(updater.states), _dense),
        }
        return pack(state, "the optimizer's state")

    def allocate(self, wanted: Wanted, form: bytes, rows: object) -> tuple[list[Any], int]:
        return self._unpacker.allocate(wanted, form, rows)

    def load(self) -> None:
        state = self._unpacker.result()
        if (kind := state.get("kind", "another framework's")) != self._kind():
            raise Mismatch(f"the run's optimizer is {kind}, and this peer has {self._kind()}")
        optimizer, updater, counts = self._parts()
        self.start = state["start"]
        vars(optimizer).update((key, v) for key, v in state["settings"].items() if key in _SETTINGS)
        counts.clear()
        counts.update((self._indices[name], count) for name, count in state["counts"].items())
        # Optimizers take classic arrays, also under the NumPy interface.
        states = _mapped(state["states"], lambda array: array.as_nd_ndarray())
        updater.states = {self._indices[name]: value for name, value in states.items()}
        # The updater moves these to their parameters' device.
        updater.states_synced = dict.fromkeys(updater.states, False)

    def reset(self) -> None:
        optimizer, updater, counts = self._parts()
        updater.states, updater.states_synced = {}, {}
        counts.clear()
        if hasattr(optimizer, "m_schedule"):
            optimizer.m_schedule = 1.0


def _mapped(state: Any, function: Any) -> Any:
    if isinstance(state, dict):
        return {key: _mapped(value, function) for key, value in state.items()}
    if isinstance(state, list | tuple):
        return type(state)(_mapped(value, function) for value in state)
    return function(state) if isinstance(state, mx.nd.NDArray) else state


def _dense(array: Any) -> Any:
    return array if array.stype == "default" else array.tostype("default")
