"""Data parallel, in the form that Horovod's users know."""

import functools
import inspect
from collections.abc import Iterable
from typing import Any

import keras

from atoll.errors import Error
from atoll.group import Group, connect
from atoll.keras._backend import backend
from atoll.keras._hook import hook_of, hooked
from atoll.keras.callbacks import DataParallel


def DistributedOptimizer(optimizer: Any, **options: Any) -> Any:
    """Makes the optimizer apply the peers' mean gradients, and gives it back.

    Each `fit` with it is a run of `DataParallel(**options)`, which is `optimizer.data_parallel`.
    Outside a run, each `apply` is a plain all-reduce.
    """
    if not isinstance(optimizer := keras.optimizers.get(optimizer), keras.Optimizer):
        raise TypeError(f"optimizer must be a keras.Optimizer, not {optimizer!r}")
    callback, hook = DataParallel(**options), hooked(optimizer)
    hook.callback = vars(optimizer)["data_parallel"] = callback
    hook.average = functools.partial(_average, options)
    _add_callbacks_to_fit()
    return optimizer


def _average(options: dict[str, Any], gradients: list[Any]) -> Any:
    if others := options.keys() - {"compression", "group"}:
        raise Error(
            f"{min(others)}= needs a run. Train with fit(), or inside "
            "optimizer.data_parallel.loop(model, optimizer)"
        )
    group = options.get("group") or connect()
    mean = functools.partial(group.allreduce, op="mean", compression=options.get("compression"))
    return backend().through(mean, gradients)


@functools.cache
def _add_callbacks_to_fit() -> None:
    """An optimizer knows neither its model nor when `fit` begins, so `fit` has to ask it."""
    fit = keras.Model.fit

    @functools.wraps(fit)
    def fit_in_run(model: Any, *arguments: Any, **keywords: Any) -> Any:
        hook = hook_of(getattr(model, "optimizer", None))
        if hook is None or hook.callback is None:
            return fit(model, *arguments, **keywords)
        call = inspect.signature(fit).bind(model, *arguments, **keywords)
        given = call.arguments.get("callbacks") or []
        if isinstance(given, keras.callbacks.CallbackList):
            given = given.callbacks
        others = [one for one in keras.tree.flatten(given) if one is not hook.callback]
        call.arguments["callbacks"] = [hook.callback, *others]
        return fit(*call.args, **call.kwargs)

    keras.Model.fit = fit_in_run


def broadcast_variables(
    variables: Iterable[Any], root: int = 0, *, group: Group | None = None
) -> None:
    """Gives each variable the value that it has on rank `root`. A run does this by itself."""
    variables = list(variables)
    if not variables:
        return
    values = [keras.ops.convert_to_numpy(variable) for variable in variables]
    # The core has no type for the unsigned seeds of JAX.
    sent = [x.view(f"i{x.itemsize}") if x.dtype.kind == "u" else x for x in values]
    came = (connect() if group is None else group).broadcast(sent, root)
    for variable, own, value in zip(variables, values, came, strict=True):
        variable.assign(value.view(own.dtype))
