"""What a loop with a gradient tape needs to train on several peers."""

from collections.abc import Iterable
from typing import Any, Literal

import tensorflow as tf

from atoll._recording import opaque
from atoll.group import Compression, Group, connect
from atoll.tensorflow._tensors import SUPPORTED, is_variable


@opaque
class DistributedGradientTape:
    """A tape whose `gradient` gives the peers' mean, which travels as one message.

        with atoll.tensorflow.DistributedGradientTape(tf.GradientTape()) as tape:
            loss = ...
        gradients = tape.gradient(loss, variables)

    It can also wrap a tape that has recorded already. `IndexedSlices` stay sparse, unless
    `sparse_as_dense`.
    """

    def __init__(
        self,
        tape: tf.GradientTape,
        *,
        op: Literal["mean", "sum"] = "mean",
        compression: Compression = "none",
        sparse_as_dense: bool = False,
        group: Group | None = None,
    ) -> None:
        if not isinstance(tape, tf.GradientTape):
            raise TypeError(f"tape must be a tf.GradientTape, not {type(tape).__name__}")
        if op not in ("mean", "sum"):
            raise ValueError(f"op must be 'mean' or 'sum', not {op!r}")
        self._tape = tape
        self._op = op
        self._compression = compression
        self._sparse_as_dense = sparse_as_dense
        self._group = connect() if group is None else group

    def __enter__(self) -> "DistributedGradientTape":
        self._tape.__enter__()
        return self

    def __exit__(self, *details: object) -> None:
        self._tape.__exit__(*details)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._tape, name)

    def gradient(self, target: Any, sources: Any, *arguments: Any, **keywords: Any) -> Any:
        """As the tape's. A gradient that is None must be so on every peer."""
        own = self._tape.gradient(target, sources, *arguments, **keywords)
        flat = tf.nest.flatten(own)
        if all(gradient is None for gradient in flat):
            return own
        if self._sparse_as_dense:
            flat = [None if one is None else tf.convert_to_tensor(one) for one in flat]
        combined = self._group.allreduce(flat, self._op, compression=self._compression)
        return tf.nest.pack_sequence_as(own, combined)


@tf.autograph.experimental.do_not_convert  # type: ignore[untyped-decorator]
def broadcast_variables(
    variables: Iterable[Any], root: int = 0, *, group: Group | None = None
) -> None:
    """Gives each variable the value that it has on rank `root`, in one message."""
    variables = list(variables)
    for variable in variables:
        if not is_variable(variable):
            raise TypeError(f"broadcast_variables takes variables, not {type(variable).__name__}")
    values = [tf.convert_to_tensor(variable) for variable in variables]
    if not values:
        return
    sent = [x if x.dtype in SUPPORTED else tf.bitcast(x, tf.uint8) for x in values]
    came = (connect() if group is None else group).broadcast(sent, root)
    for variable, own, value in zip(variables, values, came, strict=True):
        variable.assign(value if value.dtype == own.dtype else tf.bitcast(value, own.dtype))
