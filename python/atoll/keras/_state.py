"""A model's variables, and its optimizer's, as the core sees them."""

from collections.abc import Sequence
from typing import Any

import keras

from atoll._arrays import DTYPES, framework_of
from atoll._checkpoints import Exported
from atoll._core import Role
from atoll.errors import Error, Mismatch
from atoll.keras._backend import backend

_DTYPES = frozenset(DTYPES.replace(",", "").split())


def inner(optimizer: Any) -> Any:
    """The one that updates the variables."""
    scaled = isinstance(optimizer, keras.optimizers.LossScaleOptimizer)
    return optimizer.inner_optimizer if scaled else optimizer


def attach(model: Any) -> None:
    """Under JAX, `fit` leaves the variables empty between steps."""
    if hasattr(model, "state_sync"):
        model.state_sync()


def seeds_of(model: Any) -> list[Any]:
    """The state of its seed generators, which is each peer's own."""
    weights = set(map(id, model.weights))
    return [variable for variable in model.variables if id(variable) not in weights]


class Weights:
    """Weights are matched by their order, since Keras numbers its names by what a process has
    built before."""

    def __init__(self, model: Any, trained: Sequence[Any]) -> None:
        self._model = model
        self._weights = list({id(one): one for one in [*model.weights, *trained]}.values())
        self._trainable = list(map(id, model.trainable_weights))
        roles = {id(one): Role.frozen for layer in _frozen(model) for one in layer.weights}
        roles = {key: role for key, role in roles.items() if key not in self._trainable}
        roles.update(dict.fromkeys(map(id, trained), Role.trained))
        self.names = [
            (f"weight {index}", roles.get(id(one), Role.buffer))
            for index, one in enumerate(self._weights)
        ]
        for one in self._weights:
            if one.dtype not in _DTYPES:
                raise TypeError(f"{one.path} is {one.dtype}, and Atoll takes {DTYPES}")
        self._dense: list[Any] = [None] * len(self._weights)
        self.all = range(len(self._weights))
        self.buffers = [i for i in self.all if self.names[i][1] == Role.buffer]
        self.trained = [self._weights[i] for i in self.all if self.names[i][1] == Role.trained]

    def exported(self) -> list[Exported]:
        paths = [one.path for one in self._weights]
        if len(set(paths)) < len(paths):
            paths = [f"{index}/{path}" for index, path in enumerate(paths)]
        return [(path, name, "", None) for path, (name, _) in zip(paths, self.names, strict=True)]

    def check_roles(self) -> None:
        if not set(self._trainable).issuperset(map(id, self._model.trainable_weights)):
            raise Error(
                "the model trains a weight that it did not train when the run began, so the peers "
                "would drift apart. Leave the run, change the model, and start another"
            )

    def locate(self, indices: Sequence[int]) -> list[tuple[Any, int]]:
        attach(self._model)
        located = []
        for index in indices:
            dense = self._dense[index] = backend().read(self._weights[index], self._dense[index])
            framework = framework_of(dense)
            located.append((framework.export(dense), framework.stream(dense)))
        return located

    def written(self, indices: Sequence[int]) -> None:
        for index in indices:
            backend().write(self._weights[index], self._dense[index])


def _frozen(model: Any) -> list[Any]:
    """Keras has no mark for a weight that does not change, but its layer may tell."""
    return [
        layer
        for layer in model._flatten_layers()
        if not layer.trainable or getattr(layer, "lora_enabled", False)
    ]


class Variables:
    """Some variables' values, for a checkpoint or a newcomer."""

    def __init__(self, model: Any, variables: Sequence[Any], kind: str) -> None:
        self._model, self._variables, self._kind = model, variables, kind

    def state_dict(self) -> dict[str, Any]:
        attach(self._model)
        values = [keras.ops.convert_to_numpy(variable) for variable in self._variables]
        return {"kind": self._kind, "values": values}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        shapes = [tuple(variable.shape) for variable in self._variables]
        if state["kind"] != self._kind or [value.shape for value in state["values"]] != shapes:
            raise Mismatch(
                f"the run has {state['kind']} with {len(state['values'])} variables, and this peer "
                f"has {self._kind} with {len(shapes)}, or with other shapes"
            )
        attach(self._model)
        for variable, value in zip(self._variables, state["values"], strict=True):
            variable.assign(value)
