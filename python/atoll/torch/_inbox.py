"""Receiving from any source, which the core's messages do not offer."""

import contextlib
from collections import defaultdict, deque
from collections.abc import Sequence
from typing import Any

import torch

from atoll._calls import Handle
from atoll.errors import Error, PeerLost, Timeout
from atoll.group import Group
from atoll.torch._work import Work, poll


class Inbox:
    """Holds the messages that such a receive took from the core beside the one that it needed."""

    def __init__(self) -> None:
        self._held: dict[tuple[int, int], deque[torch.Tensor]] = defaultdict(deque)

    def put(self, source: int, tag: int, message: torch.Tensor) -> None:
        self._held[source, tag].append(message)

    def take(self, source: int, tag: int) -> torch.Tensor | None:
        held = self._held.get((source, tag))
        return held.popleft() if held else None


class AnySource:
    """Asks every other rank, from when it is first waited for or polled until one has answered."""

    def __init__(self, group: Group, inbox: Inbox, tag: int, timeout: float) -> None:
        self._group, self._inbox, self._tag, self._timeout = group, inbox, tag, timeout
        self._sources = [rank for rank in range(group.size) if rank != group.rank]
        self._asked: dict[int, Handle[Any]] = {}
        self._error: Error = PeerLost("there is no other rank to receive from")
        self._message: torch.Tensor | None = None
        self.source = -1

    def done(self) -> bool:
        if any(handle.done() for handle in self._asked.values()):
            self._withdraw()
        for source in self._sources if self._message is None else []:
            if (message := self._inbox.take(source, self._tag)) is not None:
                self.source, self._message = source, message
                self._withdraw()
                break
        if self._message is None and not self._asked:
            self._asked = {rank: self._group.recv_async(rank, self._tag) for rank in self._sources}
        return not self._asked

    def _withdraw(self) -> None:
        asked, self._asked = self._asked, {}
        for source, handle in asked.items():
            answered = handle.done()
            handle.cancel()
            try:
                self._inbox.put(source, self._tag, handle.wait())
            except Error as error:
                if answered:
                    self._sources.remove(source)
                    self._error = error

    def wait(self) -> torch.Tensor:
        if not poll(self.done, self._timeout):
            self._withdraw()
            raise Timeout("recv timed out waiting for any rank")
        if self._message is None:
            raise self._error
        return self._message

    def cancel(self) -> None:
        with contextlib.suppress(Error):
            self._withdraw()
        self._sources, self._error = [], Error("the call was cancelled")


class AnySourceWork(Work):
    def __init__(self, pending: AnySource, tensors: Sequence[torch.Tensor], finish: Any) -> None:
        super().__init__(pending, list(tensors), finish, None)
        self._any = pending

    def source_rank(self) -> int:
        return self._any.source

    _source_rank = source_rank
