"""DiLoCo for Hugging Face's Trainer."""

import inspect
import sys
from types import FrameType
from typing import Any

import torch.distributed as dist
import transformers
from torch.optim.lr_scheduler import ReduceLROnPlateau
from transformers.optimization import GreedyLR

import atoll.torch
from atoll.errors import Error
from atoll.transformers._run import TrainerRun
from atoll.transformers._training import NEEDED, Training

_THE_TRAINERS = {"model", "optimizer", "scheduler", "island"}


class DiLoCo(transformers.TrainerCallback):  # type: ignore[misc]
    """Makes each `train()` a run, with the options of `atoll.torch.DiLoCo`.

    Trainer(model, args, ..., callbacks=[atoll.transformers.DiLoCo(sync_every=100)]).train()

    The processes of a distributed Trainer are one peer, an island.

    Peers take the batches of one dataset in different orders. `own_data` says that each has a
    dataset of its own, to be read as it is.
    """

    def __init__(self, *, own_data: bool = False, **options: Any) -> None:
        known = inspect.signature(atoll.torch.DiLoCo).parameters
        for name in options:
            if name in _THE_TRAINERS:
                raise TypeError(f"{name}= comes from the Trainer; leave it out")
            if name not in known:
                raise TypeError(f"DiLoCo has no option {name!r}")
        self._own_data = own_data
        self._options = options
        self._run: TrainerRun | None = None
        self._training: Training

    @property
    def run(self) -> atoll.torch.DiLoCo:
        """Of the present `train()`, or the last."""
        if self._run is None:
            raise Error("there is no run until the Trainer's train() is called")
        return self._run

    def on_train_begin(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        if self._run is not None:
            self._training.abandon()
        trainer = _calling_trainer()
        _check(trainer)
        scheduler = parts["lr_scheduler"]
        if isinstance(scheduler, ReduceLROnPlateau | GreedyLR):
            scheduler = None  # The Trainer steps these by the shared model's metric.
        self._run = TrainerRun(
            parts["model"],
            parts["optimizer"],
            state.global_step,
            scheduler=scheduler,
            island=dist.group.WORLD if args.world_size > 1 else None,
            **self._options,
        )
        self._training = Training(trainer, self._run, self._own_data)
        self._training.begin(parts["train_dataloader"])

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._training.before_batches()

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._training.before_optimizer()

    def on_optimizer_step(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._training.after_optimizer()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._training.after_step(control)

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._training.end()


def _calling_trainer() -> Any:
    """Nothing that a callback is given leads to its Trainer."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if isinstance(trainer := frame.f_locals.get("self"), transformers.Trainer):
            return trainer
        frame = frame.f_back
    raise Error("this callback is for a transformers.Trainer; in another loop use atoll.torch")


def _check(trainer: Any) -> None:
    if missing := [name for name in NEEDED if not hasattr(trainer, name)]:
        raise Error(
            f"the Trainer of transformers {transformers.__version__} has no {missing[0]}, which "
            "Atoll needs. Install transformers 5.27"
        )
    if sum(isinstance(one, DiLoCo) for one in trainer.callback_handler.callbacks) > 1:
        raise Error("the Trainer has two DiLoCo callbacks; give it one")
    if trainer.is_deepspeed_enabled:
        raise Error("DeepSpeed keeps the parameters where Atoll cannot reach them; use FSDP2")
