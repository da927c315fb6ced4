"""TensorFlow trains through Keras. What only these two have runs here too, to save an import."""

import os

os.environ.update(KERAS_BACKEND="tensorflow", TF_NUM_INTEROP_THREADS="4", TF_CPP_MIN_LOG_LEVEL="2")

import tensorflow as tf

from drivers import DTYPES, example_accuracy, for_keras
from keras_cases import *  # noqa: F403
from tensorflow_cases import *  # noqa: F403


class Driver(for_keras.Driver):
    dtypes = DTYPES
    writable = False

    def array(self, values, dtype):
        return tf.constant(values.astype(tf.as_dtype(dtype).as_numpy_dtype))

    def values(self, x):
        return x.numpy().astype(float)

    def dtype(self, x):
        return x.dtype.name


def check_the_example_learns():
    assert example_accuracy("keras_fashion.py") == "100.0%"
