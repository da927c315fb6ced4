"""What Atoll raises. A call that is wrong in itself raises TypeError or ValueError instead."""

from collections.abc import Iterable


class Error(Exception):
    """The base of Atoll's errors."""


class PeerLost(Error):
    """A peer that the call needed died, left or gave up. `Group.heal` lets the rest go on."""

    def __init__(self, message: str, peers: Iterable[str] = ()) -> None:
        super().__init__(message)
        self.peers = list(peers)


class Mismatch(Error):
    """Peers disagree on the operation, shape, dtype, model or settings."""


class Refused(Error):
    """The run does not take this peer: its invite, its version or a limit."""


class Timeout(Error):
    """A call's timeout has passed; or the coordinator could not be reached, or fell silent."""
