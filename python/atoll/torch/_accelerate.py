"""Takes off the wrappers that Accelerate puts around optimizers and schedulers."""

import sys
from typing import Any


def unwrapped(value: Any) -> Any:
    """A prepared optimizer has no hooks, and steps the one inside once the gradients are whole."""
    if isinstance(value, list | tuple):
        return [unwrapped(one) for one in value]
    if (module := sys.modules.get("accelerate.optimizer")) is None:
        return value
    while isinstance(value, module.AcceleratedOptimizer):
        value = value.optimizer
    if isinstance(value, sys.modules["accelerate.scheduler"].AcceleratedScheduler):
        ranks = sys.modules["accelerate.state"].AcceleratorState().num_processes
        if ranks > 1 and value.step_with_optimizer and not value.split_batches:
            raise ValueError(
                f"Accelerate steps a prepared scheduler {ranks} times a step, and scheduler= keeps "
                "it on the optimizer's step. Leave the scheduler out of prepare()"
            )
        return value.scheduler
    return value
