"""The options of checkpoints, and the objects that they hold beside the model."""

import os
from datetime import timedelta
from numbers import Real
from typing import Any, Protocol

from atoll._messages import Wanted
from atoll._packing import Packed, Unpacker, pack

Folder = str | os.PathLike[str]
Seconds = float | timedelta
# Its name, the model's tensor, and for bytes that stand for another type that type and its shape.
Exported = tuple[str, str, str, list[int] | None]


def seconds(name: str, value: Any) -> float:
    if isinstance(value, timedelta):
        return value.total_seconds()
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number of seconds or a timedelta, not {value!r}")
    return float(value)


class Stateful(Protocol):
    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any, /) -> object: ...


class Tracked:
    """Hands an object's state to the core, and back."""

    def __init__(self, name: str, target: Stateful) -> None:
        if not all(callable(getattr(target, m, None)) for m in ("state_dict", "load_state_dict")):
            raise TypeError(
                f"{name!r} is a {type(target).__name__}, and a tracked object needs state_dict() "
                "and load_state_dict()"
            )
        self.target = target
        self.restored = False
        self._owner = f"the state of {name!r}"
        self._unpacker = Unpacker(to_gpu=True)

    def save(self) -> Packed:
        return pack(self.target.state_dict(), self._owner)

    def allocate(self, wanted: Wanted, form: bytes, rows: object) -> tuple[list[Any], int]:
        return self._unpacker.allocate(wanted, form, rows)

    def load(self) -> None:
        self.target.load_state_dict(self._unpacker.result())
        self.restored = True
