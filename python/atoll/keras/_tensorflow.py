"""Keras on TensorFlow."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from atoll.errors import Error
from atoll.keras._backend import STALE, TWICE, Apply, Inbox
from atoll.keras._hosted import HostedBackend, copy
from atoll.tensorflow._graph import is_compiling
from atoll.tensorflow._tensors import TENSORFLOW


class TensorFlowInbox(Inbox):
    """Gradients come out through variables, which is the one way that XLA has."""

    def __init__(self, optimizer: Any, apply: Apply) -> None:
        super().__init__(optimizer, apply)
        self._slots = [
            tf.Variable(tf.zeros(one.shape, one.dtype), trainable=False) for one in self._variables
        ]
        self._none = tf.zeros(len(self._variables), tf.int64)
        self._counts = tf.Variable(self._none, trainable=False)
        self._open = tf.Variable(False, trainable=False)
        self._updates = {
            compiled: tf.function(self._apply_tensors, jit_compile=compiled, autograph=False)
            for compiled in (False, True)
        }

    def set_open(self, is_open: bool) -> None:
        super().set_open(is_open)
        self._open.assign(is_open)
        self._counts.assign(self._none)

    def give(self, gradients: Mapping[int, Any]) -> None:
        if not is_compiling():
            tf.debugging.Assert(self._open, [STALE])
        for index, gradient in gradients.items():
            slot = self._slots[index]
            slot.assign(tf.cast(tf.convert_to_tensor(gradient), slot.dtype), read_value=False)
        given = [index in gradients for index in range(len(self._slots))]
        self._counts.assign_add(np.array(given, np.int64), read_value=False)

    def take(self) -> dict[int, Any]:
        counts = self._counts.numpy()
        self._counts.assign(self._none, read_value=False)
        if counts.max() > 1:
            raise Error(TWICE)
        given = np.flatnonzero(counts).tolist()
        return {index: copy(TENSORFLOW, TENSORFLOW.dense(self._slots[index])) for index in given}

    def apply(self, means: Mapping[int, Any], compiled: bool) -> None:
        self._updates[compiled]({i: TENSORFLOW.present(mean, None) for i, mean in means.items()})


class TensorFlowBackend(HostedBackend):
    inbox = TensorFlowInbox
    framework = TENSORFLOW


BACKEND = TensorFlowBackend()
