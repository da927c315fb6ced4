"""What every strategy does with a Keras model."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import keras

from atoll._checkpoints import Exported, Tracked
from atoll._core import Role
from atoll.keras._backend import backend
from atoll.keras._state import Variables, Weights, attach, inner, seeds_of
from atoll.run import Run

R = TypeVar("R", bound="KerasRun")
State = tuple[list[Any], list[Any], list[Any]]


class KerasRun(Run):
    """Call `step` after each training step."""

    _weights: Weights

    def _take_model(self, model: Any, optimizer: Any) -> None:
        if not isinstance(model, keras.Layer):
            raise TypeError(f"model must be a keras.Model, not {type(model).__name__}")
        if not isinstance(optimizer, keras.Optimizer):
            raise TypeError(f"optimizer must be a keras.Optimizer, not {type(optimizer).__name__}")
        if not model.trainable_weights:
            raise ValueError("the model has no trainable weights; build it before the run")
        if not optimizer.built:
            optimizer.build(model.trainable_variables)
        self._model, self._optimizer = model, optimizer
        self._seeds = seeds_of(model)
        kind = " in ".join(dict.fromkeys(type(o).__name__ for o in (inner(optimizer), optimizer)))
        self._handover = Tracked("the optimizer", Variables(model, optimizer.variables, kind))

    def __enter__(self: R) -> R:
        if self._seeds and not self._entered:
            self.track("keras-seeds", Variables(self._model, self._seeds, "seed generators"))
        return super().__enter__()

    @property
    def state(self) -> State:
        """For a stateless loop: the values of the model's trainable and non-trainable variables,
        and of the optimizer's."""
        trainable, others, optimizer = ([one.value for one in part] for part in self._parts())
        return trainable, others, optimizer

    def _parts(self) -> State:
        model = self._model
        return model.trainable_variables, model.non_trainable_variables, self._optimizer.variables

    def step(self, state: Sequence[Sequence[Any]] | None = None) -> State | None:
        """Ends a training step. A stateless loop gives its `state`, and goes on from the result."""
        if state is None:
            self._end_step()
            return None
        parts = self._parts()
        if list(map(len, state)) != list(map(len, parts)):
            raise ValueError("state must be like run.state: three lists, of the same lengths")
        for variables, values in zip(parts, state, strict=True):
            for variable, value in zip(variables, values, strict=True):
                variable.assign(value)
        self._end_step()
        return self.state

    @abstractmethod
    def _end_step(self) -> None: ...

    def _after_round(self) -> None:
        attach(self._model)
        super()._after_round()

    def _evaluate(self, loss: Callable[[Any], Any]) -> Any:
        seeds = [keras.ops.convert_to_numpy(seed) for seed in self._seeds]
        try:
            with backend().without_gradients():
                return loss(self._model)
        finally:
            for seed, value in zip(self._seeds, seeds, strict=True):
                seed.assign(value)

    def _names(self) -> list[tuple[str, Role]]:
        return self._weights.names

    def _exported(self) -> list[Exported]:
        return self._weights.exported()

    def _locate(self) -> list[tuple[Any, int]]:
        self._weights.check_roles()
        return self._weights.locate(self._weights.all)

    def _written(self) -> None:
        self._weights.written(self._weights.all)
