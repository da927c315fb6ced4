"""A group's calls on tensors that a graph or a tape follows, and on IndexedSlices."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from atoll._calls import Calls, Options, _unpack
from atoll._core import Kind, Neighbors
from atoll._recording import LateNeighbors
from atoll._tree import flatten, is_branch, rebuild, unfold
from atoll.errors import Error, Mismatch
from atoll.tensorflow import _gradients
from atoll.tensorflow._graph import for_atomic, is_taping, is_tracing, on_host, waiting
from atoll.tensorflow._tensors import TENSORFLOW, EagerTensor, check_dtype, is_tensor, is_variable

__all__ = ["Call", "barrier", "for_atomic", "is_tracing", "recv", "send", "takes", "takes_out"]

_ELEMENTWISE = Kind.allreduce, Kind.reduce, Kind.broadcast, Kind.neighbor_allreduce


def _leaves(x: Any) -> list[Any]:
    return unfold(x)[1] if is_branch(x) else [x]


def _like(x: Any, leaves: Sequence[Any]) -> Any:
    return rebuild(x, iter(leaves))


def takes(x: Any) -> bool:
    """Whether a collective on `x` has to be a `Call`."""
    if is_tracing():
        return True
    if type(x) is EagerTensor:
        return is_taping()
    leaves = _leaves(x)
    if tf.IndexedSlices in map(type, leaves):
        return True
    return is_taping() and any(map(is_tensor, leaves))


def takes_out(out: Any) -> bool:
    """Whether a message for `out` has to come through `recv`."""
    return is_tracing() or tf.TensorSpec in map(type, _leaves(out))


def _tensor(x: Any) -> tf.Tensor:
    """A number has the dtype that it has outside a graph."""
    if isinstance(x, tf.SparseTensor | tf.RaggedTensor):
        raise TypeError(f"Atoll takes dense tensors and IndexedSlices, not {type(x).__name__}")
    tensor = tf.convert_to_tensor(np.asarray(x) if isinstance(x, int | float) else x)
    check_dtype(tensor.dtype)
    return tensor


@dataclass(frozen=True)
class _Done:
    """The handle of a call that has its place in a graph or on a tape."""

    result: Any

    def done(self) -> bool:
        return True

    def wait(self) -> Any:
        return self.result

    def cancel(self) -> None:
        pass


@dataclass(frozen=True)
class Call:
    """A collective or a neighbor operation, less its input. `root` and `splits` may be tensors."""

    calls: Calls
    kind: Kind
    options: Options
    op: str = "sum"
    root: Any = 0
    splits: Any = None
    neighbors: Neighbors | LateNeighbors | None = None

    def start(self, background: bool, x: Any, out: Any = None) -> Any:
        _unpack(**self.options)
        call = self._settled()
        result = call(x) if out is None else call._into(x, out)
        return _Done(result) if background else result

    def other(self, kind: Kind, **details: Any) -> "Call":
        """An exact call in the same group."""
        return Call(self.calls, kind, {"timeout": self.options.get("timeout")}, **details)

    def place(self) -> list[tf.Tensor]:
        """The rank and the size, which a graph cannot keep, since they change when it heals."""
        core, spec = self.calls._core, tf.TensorSpec([], tf.int32)
        return on_host(lambda: [tf.constant(core.rank), tf.constant(core.size)], [], [spec] * 2)

    def _settled(self) -> "Call":
        """The backward pass needs the values that variables have now."""
        late = self.neighbors
        if isinstance(late, LateNeighbors):
            late = dataclasses.replace(late, tensors=list(map(_tensor, late.tensors)))
        splits = None if self.splits is None else tf.convert_to_tensor(self.splits)
        root = _tensor(self.root) if is_tensor(self.root) else self.root
        return dataclasses.replace(self, root=root, splits=splits, neighbors=late)

    def _into(self, x: Any, out: Any) -> Any:
        if is_branch(x) and unfold(out)[0] != unfold(x)[0]:
            raise ValueError("out must have the same lists and keys as the input")
        tensors, variables = list(map(_tensor, _leaves(x))), _leaves(out)
        for variable, tensor in zip(variables, tensors, strict=True):
            TENSORFLOW.check_out(variable, tensor)
        results = _leaves(self(_like(x, tensors)))
        if self.kind is Kind.reduce:
            is_root = tf.equal(self.place()[0], tf.cast(self.root, tf.int32))
            results = [tf.where(is_root, *pair) for pair in zip(results, variables, strict=True)]
        for variable, result in zip(variables, results, strict=True):
            variable.assign(result)
        return out

    def __call__(self, x: Any) -> Any:
        leaves = _leaves(x)
        adds = self.kind is Kind.allreduce and self.op in ("sum", "mean")
        if (adds or self.kind is Kind.allgather) and tf.IndexedSlices in map(type, leaves):
            return _like(x, self._with_slices(x, leaves))
        tensors = list(map(_tensor, leaves))

        @tf.custom_gradient  # type: ignore[untyped-decorator]
        def differentiable(*inputs: tf.Tensor) -> tuple[list[Any], Callable[..., Any]]:
            outputs = self._forward(x, inputs)
            return outputs, lambda *given: _gradients.backward(self, inputs, outputs, given)

        floating = any(tensor.dtype.is_floating for tensor in tensors)
        results = differentiable(*tensors) if floating else self._forward(x, tensors)
        result = _like(x, results)
        return result if self.splits is None else (result, results[-1])

    def _with_slices(self, x: Any, leaves: list[Any]) -> list[Any]:
        """Only the rows that each peer has travel. They are joined, which stands for their sum."""
        sparse = {i: leaf for i, leaf in enumerate(leaves) if type(leaf) is tf.IndexedSlices}
        dense = [None if index in sparse else leaf for index, leaf in enumerate(leaves)]
        if len(sparse) < len(leaves):
            dense = self(dense)
        parts = {index: (leaf.values, leaf.indices) for index, leaf in sparse.items()}
        options = {key: value for key, value in self.options.items() if key != "algorithm"}
        parts, ones = Call(self.calls, Kind.allgather, options)([parts, tf.ones(1, tf.int32)])
        for index, (values, indices) in parts.items():
            if self.op == "mean":
                values = values / tf.cast(tf.size(ones), values.dtype)
            dense[index] = tf.IndexedSlices(values, indices, sparse[index].dense_shape)
        return dense

    def _forward(self, x: Any, inputs: Sequence[tf.Tensor]) -> list[Any]:
        """With `splits`, the last result is the number of rows that came from each rank."""
        form, count, late = _like(x, range(len(inputs))), len(inputs), self.neighbors
        wait = waiting()
        extras = [self.root] if is_tensor(self.root) else []
        extras += [] if self.splits is None else [self.splits]
        extras += late.tensors if isinstance(late, LateNeighbors) else []

        def run(*tensors: tf.Tensor) -> list[Any]:
            values = (tensor.numpy().tolist() for tensor in tensors[count:])
            root = next(values) if is_tensor(self.root) else self.root
            splits = None if self.splits is None else next(values)
            neighbors = late.make(*values) if isinstance(late, LateNeighbors) else late
            if isinstance(late, LateNeighbors) and late.two_level and neighbors is not None:
                neighbors.two_level = True
            calls, kind, given = self.calls, self.kind, (self.options, _like(form, tensors[:count]))
            if kind in _ELEMENTWISE:
                result = wait(
                    lambda b: calls.elementwise(kind, b, *given, None, self.op, root, neighbors)
                )
                # A backward pass reaches only the peers that have a result, and needs them all.
                return [*map(tf.zeros_like, tensors[:count])] if result is None else _leaves(result)
            result = wait(lambda b: calls.reshaping(kind, b, *given, self.op, splits, neighbors))
            if splits is None:
                return _leaves(result)
            return [*_leaves(result[0]), tf.constant(result[1], tf.int32)]

        specs = [tf.TensorSpec(self._shape(tensor.shape), tensor.dtype) for tensor in inputs]
        specs += [] if self.splits is None else [tf.TensorSpec([None], tf.int32)]
        return on_host(run, [*inputs, *extras], specs)

    def _shape(self, shape: tf.TensorShape) -> tf.TensorShape:
        if self.kind in _ELEMENTWISE or shape.rank is None:
            return shape
        return tf.TensorShape([None, *shape.as_list()[1:]])


def barrier(calls: Calls, background: bool, timeout: float | None) -> Any:
    on_host(lambda: calls.barrier(True, timeout).wait() or [], [], [])
    return _Done(None) if background else None


def _refuse_background(background: bool) -> None:
    if background:
        raise Error("a graph passes messages in order; use send and recv, not their _async forms")


def send(calls: Calls, background: bool, options: Options, x: Any, to: Any, tag: Any) -> None:
    _refuse_background(background)
    tensors = list(map(_tensor, _leaves(x)))
    form = _like(x, range(len(tensors)))

    def run(to: tf.Tensor, tag: tf.Tensor, *tensors: tf.Tensor) -> list[Any]:
        calls.send(False, options, _like(form, tensors), int(to), int(tag))
        return []

    on_host(run, [_tensor(to), _tensor(tag), *tensors], [])


def recv(
    calls: Calls, background: bool, timeout: float | None, source: Any, tag: Any, out: Any
) -> Any:
    _refuse_background(background)
    targets = [] if out is None else _leaves(out)
    if not targets or not all(is_variable(t) or isinstance(t, tf.TensorSpec) for t in targets):
        raise TypeError(
            "a graph has to know what it receives; give recv variables or tf.TensorSpecs as out="
        )
    specs = [tf.TensorSpec(target.shape, target.dtype) for target in targets]
    wanted = dict(flatten(_like(out, specs), "the message"))

    def run(source: tf.Tensor, tag: tf.Tensor) -> list[Any]:
        message = calls.recv(False, timeout, int(source), int(tag), None)
        came = {path: _tensor(leaf) for path, leaf in flatten(message, "the message")}
        if came.keys() != wanted.keys():
            raise Mismatch("the message has other lists or keys than out")
        for path, spec in wanted.items():
            if not spec.is_compatible_with(tensor := came[path]):
                raise Mismatch(
                    f"{path} is {tensor.dtype.name} of shape {tensor.shape}, and out has "
                    f"{spec.dtype.name} of shape {spec.shape}"
                )
        return list(came.values())

    results = on_host(run, [_tensor(source), _tensor(tag)], specs)
    for index, target in enumerate(targets):
        if is_variable(target):
            target.assign(results[index])
            results[index] = target
    return _like(out, results)
