"""Hands the arrays of a group's calls to the core, and its results back."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from sys import modules
from typing import Any, Generic, TypeVar

from atoll import _core, _messages
from atoll._arrays import Framework, Lane, framework_of
from atoll._core import Kind, Neighbors
from atoll._recording import recorder
from atoll._tree import is_branch, rebuild, unfold
from atoll.errors import Error

T = TypeVar("T")
Options = Mapping[str, Any]


class Handle(Generic[T]):
    """A call that runs on the communication thread."""

    def __init__(
        self, core: _core.Handle, result: Callable[[], T], pending: dict[Handle[Any], object]
    ) -> None:
        self._core = core
        self._finish: Callable[[], T] | None = result
        self._error: Exception | None = None
        self._pending = pending

    def done(self) -> bool:
        """Whether it has finished or failed, so that `wait` returns at once."""
        return self._core.done()

    def wait(self) -> T:
        """Gives or raises what the blocking call would have."""
        if self._error is not None:
            raise self._error
        try:
            self._core.wait()
        except Exception as error:
            if self.done():  # Or else a signal handler raised it.
                self._error = error
            raise
        if (finish := self._finish) is not None:
            self._result, self._finish = finish(), None
            self._pending.pop(self, None)
        return self._result

    def cancel(self) -> None:
        """Makes it fail unless it is done, as a timeout does."""
        self._core.cancel()


class Operands:
    """An array, or nested lists and dicts of them, as dense arrays."""

    __slots__ = ("dense", "form", "frameworks", "leaves", "made", "offered", "rows", "tree")

    def __init__(self, x: Any) -> None:
        self.tree = x
        self.made: list[Any] | None = None
        self.offered: Sequence[Any] = ()
        if is_branch(x):
            self.form, self.leaves = unfold(x)
            self.frameworks = [framework_of(leaf) for leaf in self.leaves]
            self.dense = [f.dense(a) for f, a in zip(self.frameworks, self.leaves, strict=True)]
        else:
            framework = framework_of(x)
            self.form, self.leaves, self.frameworks = "", [x], [framework]
            self.dense = [framework.dense(x)]

    def export(self, arrays: list[Any]) -> list[Any]:
        if len(arrays) == 1:
            return [self.frameworks[0].export(arrays[0])]
        return [f.export(array) for f, array in zip(self.frameworks, arrays, strict=True)]

    def lane(self, background: bool) -> Lane | None:
        for index, dense in enumerate(self.dense):
            if lane := self.frameworks[index].lane(dense, background):
                return lane
        return None

    def make(self, shapes: Sequence[Sequence[int]] | None = None) -> list[Any]:
        """New arrays for the result, exported."""
        self.made = [
            self._room(index, shapes[index] if shapes else None) for index in range(len(self.dense))
        ]
        return self.export(self.made)

    def _room(self, index: int, shape: Sequence[int] | None) -> Any:
        dense, array = self.dense[index], self.offered[index] if self.offered else None
        if array is not None and array.dtype == dense.dtype and array.shape == tuple(shape or ()):
            return array
        return self.frameworks[index].empty(dense, shape)

    def allocator(self, lane: Lane | None) -> Callable[..., tuple[list[Any], int]]:
        def allocate(wanted: _messages.Wanted, _: bytes, rows: list[int]) -> tuple[list[Any], int]:
            self.rows = rows
            if lane is None:
                return self.make([shape for _, shape in wanted]), 0
            with lane.allocating():
                return self.make([shape for _, shape in wanted]), lane.stream

        return allocate

    def result(self) -> Any:
        """What was made, in the form of the input."""
        if self.made is None:
            return None
        if not is_branch(self.tree):
            return self.frameworks[0].present(self.made[0], self.tree)
        triples = zip(self.frameworks, self.made, self.leaves, strict=True)
        return rebuild(self.tree, (f.present(made, leaf) for f, made, leaf in triples))

    def targets(self, out: Any) -> Operands:
        """`out` as operands, once it is known to take a result like these."""
        leaves = [out]
        if out is self.tree:
            leaves = self.leaves
        elif is_branch(self.tree):
            form, leaves = unfold(out)
            if form != self.form:
                raise ValueError("out must have the same lists and keys as the input")
        for index, leaf in enumerate(leaves):
            self.frameworks[index].check_out(leaf, self.leaves[index])
        return self if out is self.tree else Operands(out)

    def direct(self) -> bool:
        """Whether the core can write to the caller's own arrays."""
        if all(map(operator.is_, self.dense, self.leaves)):
            return True
        triples = zip(self.frameworks, self.leaves, self.dense, strict=True)
        return all(dense is leaf or f.shares(leaf, dense) for f, leaf, dense in triples)

    def take(self, results: list[Any]) -> Any:
        """Writes the results to the caller's arrays, unless they are there already."""
        for index, leaf in enumerate(self.leaves):
            framework, result = self.frameworks[index], results[index]
            if result is leaf or (result is self.dense[index] and framework.shares(leaf, result)):
                framework.touch(leaf)
            else:
                framework.assign(leaf, result)
        return self.tree


class Calls:
    """Each method gives its result, or in the `background` a Handle on it."""

    def __init__(self, core: _core.Group, parent: Calls | None) -> None:
        self._core = core
        # The core borrows a call's arrays and its allocator, even if its handle is dropped.
        self._pending: dict[Handle[Any], object] = parent._pending if parent else {}
        self._crowded = 0

    def elementwise(
        self,
        kind: Kind,
        background: bool,
        options: Options,
        x: Any,
        out: Any,
        op: str,
        root: int = 0,
        neighbors: Neighbors | None = None,
    ) -> Any:
        if modules.get("tensorflow") and recorder().takes(x):
            recorded = recorder().Call(self, kind, options, op, root, None, neighbors)
            return recorded.start(background, x, out)
        if not (background or options or kind is Kind.reduce or is_branch(x)):
            framework = framework_of(x)
            dense = framework.dense(x)
            if out is None or (
                out is x and (dense is x or framework.shares(x, dense)) and not self._core.in_atomic
            ):
                return self._whole_array(kind, framework, x, dense, out is x, op, root, neighbors)

        inputs = Operands(x)
        outs = None if out is None else inputs.targets(out)
        in_atomic = outs is not None and self._core.in_atomic
        # Only its allocator tells whether this peer turns out to be the root.
        rooted = kind is Kind.reduce
        given: list[Any] | bool | None
        if outs is not None and not in_atomic and outs.direct():
            written, given = outs.dense, outs is inputs or outs.export(outs.dense)
        else:
            written, given = None, None if rooted else inputs.make()
        lane = inputs.lane(background)
        allocate = inputs.allocator(lane) if given is None else None

        def result() -> Any:
            if outs is None or in_atomic:
                return inputs.result()
            results = written or inputs.made
            if rooted and (results is None or self._core.rank != root):
                return None
            return outs.take(results or [])

        call = self._run(
            kind,
            background,
            options,
            result,
            inputs,
            lane,
            given,
            allocate,
            op,
            root,
            neighbors=neighbors,
        )
        if outs is not None and in_atomic:
            self._core.on_commit(
                lambda: _take_on_commit(outs, inputs, call if background else None)
            )
        return call

    def _whole_array(
        self,
        kind: Kind,
        framework: Framework,
        x: Any,
        dense: Any,
        in_place: bool,
        op: str,
        root: int,
        neighbors: Neighbors | None,
    ) -> Any:
        """A short way for the commonest call, whose time is mostly Python's if it is small."""
        if in_place:
            framework.check_out(x, x)
        result = x if in_place else framework.empty(dense)
        source, given = [framework.export(dense)], in_place or [framework.export(result)]
        stream, how = framework.stream(dense), str(op)
        self._core.call(
            kind,
            source,
            stream,
            given,
            None,
            "",
            how,
            operator.index(root),
            0,
            None,
            *_DEFAULTS,
            False,
            neighbors,
        )
        if in_place:
            framework.touch(x)
        return result if in_place or dense is x else framework.present(result, x)

    def reshaping(
        self,
        kind: Kind,
        background: bool,
        options: Options,
        x: Any,
        op: str = "sum",
        splits: Sequence[int] | None = None,
        neighbors: Neighbors | None = None,
        into: Sequence[Any] = (),
    ) -> Any:
        """Each of `into` is None, or a dense array that takes its result if that is like it."""
        if modules.get("tensorflow") and recorder().takes(x):
            recorded = recorder().Call(self, kind, options, op, 0, splits, neighbors)
            return recorded.start(background, x)
        inputs = Operands(x)
        inputs.offered = into
        lane = inputs.lane(background)
        result = inputs.result
        if splits is not None:
            splits = [operator.index(split) for split in splits]
            if not splits:
                raise ValueError("splits needs a number for each peer")
            result = lambda: (inputs.result(), inputs.rows)  # noqa: E731
        allocate = inputs.allocator(lane)
        return self._run(
            kind,
            background,
            options,
            result,
            inputs,
            lane,
            None,
            allocate,
            op,
            splits=splits,
            neighbors=neighbors,
        )

    def barrier(self, background: bool, timeout: float | None) -> Any:
        if modules.get("tensorflow") and recorder().is_tracing():
            return recorder().barrier(self, background, timeout)
        return self._run(Kind.barrier, background, {"timeout": timeout}, _nothing)

    def send(self, background: bool, options: Options, x: Any, to: int, tag: int) -> Any:
        if modules.get("tensorflow") and recorder().is_tracing():
            return recorder().send(self, background, options, x, to, tag)
        inputs = Operands(x)
        inputs.form = _messages.describe(x)
        lane = inputs.lane(background)
        return self._run(Kind.send, background, options, _nothing, inputs, lane, peer=to, tag=tag)

    def recv(self, background: bool, timeout: float | None, source: int, tag: int, out: Any) -> Any:
        if modules.get("tensorflow") and recorder().takes_out(out):
            return recorder().recv(self, background, timeout, source, tag, out)
        lane = None
        allocate: Callable[..., Any]
        if out is None:
            receipt = _messages.Receipt(background)
            allocate, result = receipt.allocate, receipt.result
        else:
            outs = Operands(out)
            outs.targets(out)
            deferred = self._core.in_atomic
            if deferred or not outs.direct():
                outs.make()
            lane = outs.lane(background)

            def into_out(wanted: _messages.Wanted, form: bytes, _: object) -> tuple[list[Any], int]:
                _messages.check_form(wanted, form, outs.form)
                return outs.export(outs.made or outs.dense), lane.stream if lane else 0

            allocate = into_out
            result = outs.result if deferred else lambda: outs.take(outs.made or outs.dense)
        options = {"timeout": timeout}
        call = self._run(
            Kind.recv, background, options, result, None, lane, None, allocate, "sum", source, tag
        )
        if out is not None and deferred:
            self._core.on_commit(lambda: _take_on_commit(outs, outs, call if background else None))
        return call

    def _run(
        self,
        kind: Kind,
        background: bool,
        options: Options,
        result: Callable[[], Any],
        inputs: Operands | None = None,
        lane: Lane | None = None,
        out: list[Any] | bool | None = None,
        allocate: Callable[..., Any] | None = None,
        op: str = "sum",
        peer: int = 0,
        tag: int = 0,
        splits: Sequence[int] | None = None,
        neighbors: Neighbors | None = None,
    ) -> Any:
        compression, timeout, algorithm = _unpack(**options) if options else _DEFAULTS
        core = self._core.call(
            kind,
            inputs.export(inputs.dense) if inputs else [],
            lane.stream if lane else 0,
            out,
            allocate,
            inputs.form if inputs else "",
            str(op),
            operator.index(peer),
            operator.index(tag),
            splits,
            compression,
            timeout,
            algorithm,
            background,
            neighbors,
        )
        if core is None:
            return result()
        handle = Handle(core, result, self._pending)
        self._pending[handle] = inputs, allocate, result
        if len(self._pending) > self._crowded:
            for other in list(self._pending):
                if other.done():
                    self._pending.pop(other, None)
            self._crowded = 2 * len(self._pending)
        return handle


def _unpack(
    compression: str | None = None,
    timeout: float | None = None,
    algorithm: str = "auto",
    **others: object,
) -> tuple[str, float | None, str]:
    if others:
        raise TypeError(
            f"there is no option {min(others)!r}; calls take compression, timeout and algorithm"
        )
    seconds = None if timeout is None else float(timeout)
    return "none" if compression is None else str(compression), seconds, str(algorithm)


_DEFAULTS = _unpack()


def _nothing() -> None:
    pass


def _take_on_commit(outs: Operands, source: Operands, handle: Handle[Any] | None) -> None:
    try:
        if handle is not None:
            handle.wait()
    except (Error, ValueError):
        return  # The block has dealt with that, or it would not have committed.
    if source.made is not None:
        outs.take(source.made)
