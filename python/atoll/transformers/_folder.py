"""Keeps peers that share an `output_dir` from writing and pruning the same checkpoints."""

import fcntl
from pathlib import Path
from typing import IO


class FolderLock:
    """Nobody waits for it, and it ends with its holder's process."""

    def __init__(self, folder: str) -> None:
        self._path = Path(folder, ".atoll-lock")
        self._file: IO[bytes] | None = None

    def try_take(self) -> bool:
        if self._file is None:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            file = self._path.open("ab")
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                file.close()
                return False
            except OSError:  # This file system has no locks.
                file.close()
                return True
            self._file = file
        return True

    def release(self) -> None:
        if self._file is not None:
            # A data loader's forked workers hold the file open too.
            fcntl.flock(self._file, fcntl.LOCK_UN)
            self._file.close()
            self._file = None
