"""Atoll's calls as torch.distributed's Work objects and futures."""

import atexit
import contextlib
import queue
import threading
import time
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch.futures import Future

from atoll.errors import Error


class Pending(Protocol):
    def done(self) -> bool: ...

    def wait(self) -> Any: ...

    def cancel(self) -> None: ...


def poll(done: Callable[[], bool], seconds: float) -> bool:
    """Whether it came true in time. A handle's own wait has no limit, and takes no alternatives."""
    deadline, pause = time.monotonic() + seconds, 2e-5
    while not done():
        if time.monotonic() > deadline:
            return False
        time.sleep(pause)
        pause = min(2 * pause, 2e-3)
    return True


@contextlib.contextmanager
def as_backend_error() -> Iterator[None]:
    """Scripts catch PyTorch's errors."""
    try:
        yield
    except Error as error:
        raise dist.DistBackendError(f"{type(error).__name__}: {error}") from error


class Work(dist.Work):
    """`finish` gets the call's result, once, and writes what the core has not to the `outputs`."""

    def __init__(
        self,
        pending: Pending | None,
        outputs: list[torch.Tensor],
        finish: Callable[[Any], object] | None,
        waiter: "Waiter | None",
    ) -> None:
        """With no `waiter`, a future gets a thread of its own."""
        super().__init__()
        self._pending = pending
        self._outputs = outputs
        self._finish = finish
        self._waiter = waiter
        self._lock = threading.Lock()
        self._future: Future[Any] | None = None

    def wait(self, timeout: timedelta | None = None) -> bool:
        pending = self._pending
        if pending and timeout and not poll(pending.done, timeout.total_seconds()):
            raise dist.DistBackendError(f"Timeout: the call is not done after {timeout}")
        with as_backend_error():
            result = pending.wait() if pending else None
        with self._lock:
            if self._finish is not None:
                with torch.no_grad():
                    self._finish(result)
            self._pending = self._finish = None
        return True

    def is_completed(self) -> bool:
        if (pending := self._pending) and not pending.done():
            return False
        with contextlib.suppress(RuntimeError, ValueError):  # wait() raises it again.
            self.wait()
        return True

    def cancel(self) -> None:
        if pending := self._pending:
            pending.cancel()

    def result(self) -> list[torch.Tensor]:
        self.wait()
        return self._outputs

    def get_future(self) -> Future[Any]:
        if self._future is None:
            devices: list[Any] = list({out.device for out in self._outputs if out.is_cuda})
            over: Future[Any] = Future(devices=devices)
            # PyTorch's C++ code sees an error only if a callback raised it.
            self._future = over.then(lambda _: self.result())
            if self._pending is None or Waiter.is_current():
                self.conclude(over)
            elif self._waiter is not None:
                self._waiter.add(self, over)
            else:
                alone = Waiter()
                alone.add(self, over)
                alone.close()
        return self._future

    def conclude(self, over: Future[Any]) -> None:
        with contextlib.suppress(Exception):  # The future's callback raises it again.
            self.wait()
        over.set_result(None)


class Waiter:
    """A thread that completes futures in turn. Their callbacks run on it."""

    _NAME = "atoll-futures"

    def __init__(self) -> None:
        self._queue: queue.SimpleQueue[tuple[Work, Future[Any]] | None] = queue.SimpleQueue()
        self._open: set[Work] = set()
        self._thread: threading.Thread | None = None
        self._closed = False

    @classmethod
    def is_current(cls) -> bool:
        """A callback may wait for a future of its own, which no other thread would complete."""
        return threading.current_thread().name == cls._NAME

    def add(self, work: Work, over: Future[Any]) -> None:
        if self._closed:
            return work.conclude(over)
        self._open.add(work)
        self._queue.put((work, over))
        if self._thread is None:
            self._thread = threading.Thread(target=self._serve, name=self._NAME, daemon=True)
            self._thread.start()
            atexit.register(self._stop)

    def close(self) -> None:
        """The thread ends after what it has been given."""
        self._closed = True
        self._queue.put(None)

    def _serve(self) -> None:
        while (task := self._queue.get()) is not None:
            task[0].conclude(task[1])
            self._open.discard(task[0])
            del task
        atexit.unregister(self._stop)

    def _stop(self) -> None:
        """A thread that is inside PyTorch when the interpreter ends would abort the process."""
        self.close()
        if self._thread is not None and self._thread.is_alive():
            for work in list(self._open):
                work.cancel()
            self._thread.join()
