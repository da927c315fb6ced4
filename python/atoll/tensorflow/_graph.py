"""Runs a group's calls as operations of a graph, in the order in which the program made them."""

import collections
import contextlib
import functools
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
import tensorflow as tf
from tensorflow.python.eager import record
from tensorflow.python.ops import control_flow_util

from atoll.errors import Error
from atoll.group import _spawned
from atoll.tensorflow._tensors import TENSORFLOW

T = TypeVar("T")

# A graph passes on only the text of an error.
_failures: collections.deque[Exception] = collections.deque(maxlen=64)
_making_token = threading.Lock()


def is_tracing() -> bool:
    return not tf.executing_eagerly() and tf.inside_function()


def is_compiling() -> bool:
    """For XLA, which cannot call back to Python."""
    return bool(control_flow_util.GraphOrParentsInXlaContext(tf.compat.v1.get_default_graph()))


def is_taping() -> bool:
    return bool(record.could_possibly_record())


def on_host(
    function: Callable[..., Sequence[Any]], inputs: Sequence[Any], specs: Sequence[tf.TensorSpec]
) -> list[Any]:
    """`function` takes and gives eager tensors: now, or each time that the graph runs."""
    if tf.executing_eagerly():
        with record.stop_recording():
            return list(function(*inputs))
    if is_compiling():
        raise Error(
            "XLA cannot compile a call to other peers. Make it outside the function that has "
            "jit_compile=True, which a plain tf.function can call"
        )
    _check_threads()

    def run(*arrays: Any) -> list[Any]:
        try:
            tensors = [TENSORFLOW.present(np.asarray(array), None) for array in arrays]
            with record.stop_recording():
                return [*map(np.asarray, function(*tensors)), np.asarray(True)]
        except Exception as error:
            _failures.append(error)
            raise

    # TensorFlow orders the writes to a variable, across loops, branches and nested functions. It
    # orders nothing in a function's backward graph, so each call also follows the last directly.
    graph = tf.compat.v1.get_default_graph()
    with tf.control_dependencies(getattr(graph, "_atoll_last", [])):
        before = _write_token(graph)
    with tf.control_dependencies([before]):
        dtypes = [*(spec.dtype for spec in specs), tf.bool]
        *results, done = tf.numpy_function(run, list(inputs), dtypes, name="atoll")
    with tf.control_dependencies([done]):
        graph._atoll_last = [_write_token(graph)]
    for result, spec in zip(results, specs, strict=True):
        result.set_shape(spec.shape)
    return list(results)


def waiting() -> Callable[..., Any]:
    """Gives a way to make a call, from a function that takes `background`. A graph's calls start
    there, since only the thread of an atomic block may make blocking ones in it."""
    if tf.executing_eagerly():
        return lambda start: start(False)
    return lambda start: start(True).wait()


def _write_token(graph: Any) -> tf.Operation:
    return tf.raw_ops.AssignAddVariableOp(resource=_token_in(graph), value=tf.constant(1, tf.int64))


def _token_in(graph: Any) -> tf.Tensor:
    """The gradient of a loop or a branch can capture only what its forward graph has, and only if
    that has it from the graph around it."""
    if hasattr(graph, "_forward_graph"):
        return _token_in(graph._forward_graph)
    if graph.is_control_flow_graph:
        return graph.capture(_token_in(graph.outer_graph))
    with _making_token:
        return graph.capture(_make_token().handle)


@functools.cache
def _make_token() -> tf.Variable:
    with tf.init_scope(), tf.device("CPU"):
        return tf.Variable(0, dtype=tf.int64, trainable=False, name="atoll_order")


def _check_threads() -> None:
    """A call keeps one of TensorFlow's threads until all peers have made it."""
    if (group := getattr(_spawned, "group", None)) is None:
        return
    threads = (
        tf.config.threading.get_inter_op_parallelism_threads()
        or int(os.environ.get("TF_NUM_INTEROP_THREADS") or 0)
        or len(os.sched_getaffinity(0))
    )
    if 0 < threads < group.size:
        raise Error(
            f"the {group.size} peers of spawn() would wait for each other on TensorFlow's "
            f"{threads} threads; set TF_NUM_INTEROP_THREADS={group.size}"
        )


@contextlib.contextmanager
def unwrap_errors() -> Iterator[None]:
    """A `tf.function` raises `tf.errors.OpError` when a call in it fails. In this block it raises
    the call's own error, such as `PeerLost`."""
    try:
        yield
    except tf.errors.OpError as wrapped:
        for error in reversed(list(_failures)):
            if f"{type(error).__name__}: {error}" in wrapped.message:
                raise error from None
        raise


def for_atomic(block: Callable[[], T]) -> Callable[[], T]:
    """It runs again only after a PeerLost of its own type."""
    if is_tracing():
        raise Error("atomic() cannot be part of a graph; call the tf.function inside atomic()")
    return unwrap_errors()(block)
