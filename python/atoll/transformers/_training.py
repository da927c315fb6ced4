"""One call of `Trainer.train()` inside a run.

A callback is not told of exceptions, cannot choose the batches, and is not called before an
evaluation or a save. So while it trains, a few of the Trainer's methods are wrapped.
"""

import contextlib
import functools
import os
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from transformers import set_seed

from atoll.errors import Error
from atoll.transformers._batches import Indexed, Stream, is_indexed
from atoll.transformers._folder import FolderLock
from atoll.transformers._run import TrainerRun

NEEDED = ("_run_epoch", "_maybe_log_save_evaluate", "_evaluate", "_globalstep_last_logged")
_DUTIES = ("should_evaluate", "should_save")


class Training:
    """Keeps the Trainer on the run's step, and its evaluations and saves on the shared model."""

    def __init__(self, trainer: Any, run: TrainerRun, own_data: bool) -> None:
        self._trainer, self._run, self._own_data = trainer, run, own_data
        self._args, self._state = trainer.args, trainer.state
        self._undo = contextlib.ExitStack()
        self._inside = False  # The run.
        self._in_epoch = False
        self._begun = False  # A step has its number, and is not taken yet.
        self._skipped = 0  # Step numbers that this peer did not take.
        self._reported = self._state.global_step
        self._due: set[str] = set()
        self._done: dict[str, int] = {}
        self._report_again: Callable[[], None] = self._leave
        self._round = 0
        self._round_step = -1
        self._lock = FolderLock(self._args.output_dir)
        self._undo.callback(self._lock.release)
        self._has_subfolder = False
        self._writes = False

    def begin(self, loader: Any) -> None:
        self._run.__enter__()
        self._inside = True
        with self._guard():
            self._wrap(self._trainer, "_run_epoch", self._run_epoch)
            self._wrap(self._trainer, "_maybe_log_save_evaluate", self._report)
            self._wrap(self._trainer, "log", self._log)
            self._wrap(self._trainer, "_evaluate", _call)
            self._wrap(self._trainer.callback_handler, "on_epoch_begin", _call)
            self._take_place(loader)

    def end(self) -> None:
        with self._guard():
            self._leave()
        self._undo.close()

    def abandon(self) -> None:
        try:
            if self._inside:
                self._inside = False
                self._run.__exit__(Error)
        finally:
            self._undo.close()

    def before_batches(self) -> None:
        if not self._in_epoch:
            self.abandon()
            raise Error(f"{type(self._trainer).__name__} has a loop that Atoll cannot follow")
        self._loss_before = self._trainer._tr_loss.clone()

    def before_optimizer(self) -> None:
        self._run.log(loss=self._trainer._tr_loss - self._loss_before)

    def after_optimizer(self) -> None:
        """A round may have moved the run's step. The Trainer adds one to its own next."""
        self._begun = False
        self._move_to(max(self._state.global_step, self._run.global_step - 1))
        if (last := self._run.last_round) is not None and last.number != self._round:
            self._round, self._round_step = last.number, self._state.global_step + 1

    def after_step(self, control: Any) -> None:
        """The Trainer looks only for exact multiples of its intervals, which a jump may pass."""
        args, state = self._args, self._state
        before, self._reported = self._reported, state.global_step

        def passed(strategy: str, every: int) -> bool:
            return strategy == "steps" and every > 0 and before // every < self._reported // every

        control.should_log |= passed(args.logging_strategy, state.logging_steps)
        control.should_save |= passed(args.save_strategy, state.save_steps)
        if args.eval_delay <= state.global_step:
            control.should_evaluate |= passed(args.eval_strategy, state.eval_steps)
        if self._skipped:
            self._set_epochs()

    @contextlib.contextmanager
    def _guard(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.abandon()
            raise

    def _wrap(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        original = getattr(owner, name)

        @functools.wraps(original)
        def wrapped(*arguments: Any, **keywords: Any) -> Any:
            # An error in log() may be one that its caller handles.
            with contextlib.nullcontext() if name == "log" else self._guard():
                return wrapper(original, *arguments, **keywords)

        if name in vars(owner):
            self._undo.callback(setattr, owner, name, original)
        else:
            self._undo.callback(delattr, owner, name)
        setattr(owner, name, wrapped)

    def _take_place(self, loader: Any) -> None:
        run, args, step = self._run, self._args, self._run.global_step
        if step < self._state.global_step:
            warnings.warn(
                f"the Trainer resumed at step {self._state.global_step}, but the run stands at "
                f"step {step}, so it goes on from there with the run's model",
                stacklevel=1,
            )
        self._move_to(step)
        self._reported = step
        self._round = run.last_round.number if run.last_round else 0
        slot = 0 if self._own_data else run.slot
        accumulation = args.gradient_accumulation_steps
        self._batches: Indexed | Stream
        if is_indexed(loader):
            self._batches = Indexed(loader, accumulation, slot)
        else:
            slots = (lambda: 1) if self._own_data else (lambda: run.slots)
            skipped = 0 if args.ignore_data_skip else step
            self._batches = Stream(loader, accumulation, slot, slots, skipped)
        self._set_epochs()
        # For dropout, masking, and datasets that draw their examples.
        if run.slot or step:
            set_seed(int(np.random.SeedSequence([args.seed, run.slot, step]).generate_state(1)[0]))

    def _set_epochs(self) -> None:
        if (epochs := self._batches.epochs_at(self._state.global_step)) is not None:
            self._state.epoch = epochs

    def _move_to(self, step: int) -> None:
        """The Trainer's mean losses and speeds count only the steps that this peer took."""
        skipped = step - self._state.global_step
        self._state.global_step = step
        self._trainer._globalstep_last_logged += skipped
        self._trainer._initial_global_step += skipped
        self._skipped += abs(skipped)

    def _begin_step(self) -> bool:
        if not self._begun:
            if not self._inside or (step := self._run.begin_step(self._state.max_steps)) is None:
                self._trainer.control.should_training_stop = True
                return False
            self._move_to(step)
            self._begun = True
        return True

    def _epoch(self) -> Iterator[Any]:
        """The batches from the run's step to the end of its epoch."""
        epoch = int(self._batches.epochs_at(self._state.global_step) or 0)
        while self._begin_step():
            if int(self._batches.epochs_at(self._state.global_step) or 0) != epoch:
                return
            batches, last = self._batches.take(self._state.global_step)
            yield from batches
            if last:
                return

    def _run_epoch(self, original: Callable[..., None], *, epoch: int, **others: Any) -> None:
        trainer = self._trainer
        while self._begin_step():
            epochs = self._batches.epochs_at(self._state.global_step)
            ours = {"train_dataloader": self._epoch(), "resume_from_checkpoint": None}
            self._in_epoch = True
            original(epoch=epoch if epochs is None else int(epochs), **others | ours)
            self._in_epoch = False
            # A Trainer that resumed ahead of the run has too few epochs left.
            if trainer.control.should_training_stop or epoch + 1 < self._state.num_train_epochs:
                break
            trainer.callback_handler.on_epoch_begin(self._args, self._state, trainer.control)
        if self._inside and trainer.control.should_training_stop:  # It came between two epochs.
            self._report_again()

    def _leave(self) -> None:
        if self._inside:
            if self._state.global_step >= self._state.max_steps:
                self._begin_step()  # Tells the run that the loop is at its end.
            self._inside = False
            self._run.__exit__(None)

    def _report(self, original: Callable[..., None], *arguments: Any, **keywords: Any) -> None:
        """Only a round changes the shared model, so what falls due waits for the next one."""
        control, step = self._trainer.control, self._state.global_step
        self._report_again = functools.partial(self._report, original, *arguments, **keywords)
        self._due.update(duty for duty in _DUTIES if getattr(control, duty))
        if control.should_training_stop and self._inside:
            # While all peers are still there, so that the folder does not change hands.
            self._writes = self._args.save_strategy != "no" and self._claim_folder()
            if self._args.save_strategy in ("steps", "epoch"):
                self._due.add("should_save")
            self._leave()
        now = set()
        if not self._inside or step == self._round_step:
            now = {duty for duty in self._due if self._done.get(duty) != step}
            self._due.clear()
            self._done |= dict.fromkeys(now, step)
        if self._inside and now and self._args.save_strategy != "no":
            self._writes = self._claim_folder()
        control.should_evaluate = "should_evaluate" in now
        control.should_save = "should_save" in now and self._writes
        with self._run.shared() if now and self._inside else contextlib.nullcontext():
            original(*arguments, **keywords)

    def _claim_folder(self) -> bool:
        """Whether this peer writes the checkpoints. One that needs its own gets a subfolder."""
        if self._has_subfolder:
            return True
        args = self._args
        has_lock = args.process_index == 0 and self._lock.try_take()
        if args.world_size > 1:
            flag = torch.tensor(int(has_lock), device=args.device)
            dist.broadcast(flag, 0)
            has_lock = bool(flag)
        if not has_lock and (args.load_best_model_at_end or args.save_strategy == "best"):
            self._undo.callback(setattr, args, "output_dir", args.output_dir)
            args.output_dir = os.path.join(args.output_dir, f"slot-{self._run.slot}")
            self._has_subfolder = True
            return True
        return bool(has_lock)

    def _log(self, original: Callable[..., None], logs: Any, *rest: Any, **keywords: Any) -> None:
        if "loss" in logs and (last := self._run.last_round) is not None:
            logs = {**logs, "round": last.number, "peers": len(last.contributors)}
            if "loss" in last.metrics:
                logs["round_loss"] = last.metrics["loss"]
        original(logs, *rest, **keywords)


def _call(original: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    return original(*arguments, **keywords)
