"""The peers' mean of an epoch's metrics."""

import math
import statistics
import warnings
from typing import Any

import keras

from atoll.errors import Mismatch
from atoll.group import Group, connect
from atoll.keras._fit import fit_of, go_first


class AverageMetrics(keras.callbacks.Callback):  # type: ignore[misc]
    """Replaces an epoch's numbers with the peers' means, before any other callback sees them. So
    `EarlyStopping` and `ReduceLROnPlateau` decide alike on all peers.

    Every peer waits for the others at the end of each epoch. Values that are not finite are left
    out, unless all are.
    """

    def __init__(self, *, group: Group | None = None) -> None:
        super().__init__()
        self._group = group

    def on_train_begin(self, logs: Any = None) -> None:
        if (local := fit_of(self)) is not None:
            go_first(self, local["callbacks"])

    def on_epoch_end(self, epoch: int, logs: dict[str, Any] | None = None) -> None:
        group = connect() if self._group is None else self._group
        if logs is None or group.is_guest:
            return
        own = {key: float(value) for key, value in logs.items() if isinstance(value, int | float)}
        try:
            reports = group.atomic(lambda: group.allgather_object(own))
        except Mismatch as error:
            warnings.warn(f"this epoch's metrics are this peer's own: {error}", stacklevel=1)
            return
        for key in dict.fromkeys(key for report in reports for key in report):
            values = [report[key] for report in reports if key in report]
            finite = list(filter(math.isfinite, values))
            logs[key] = statistics.fmean(finite) if finite else values[0]
