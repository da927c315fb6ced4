"""What every `import torch` runs, as an entry point. It stands outside `atoll`, so that it loads
nothing more, and PyTorch imports even where Atoll does not."""

import os
from collections.abc import Iterator
from typing import Any


def add_rendezvous() -> None:
    """Adds `atoll://`. For a peer with an invite, `env://` falls back on it where it would fail."""
    import torch.distributed

    if not torch.distributed.is_available():
        return
    from torch.distributed.rendezvous import _rendezvous_handlers as handlers

    if "atoll" in handlers:
        return
    by_variables = handlers["env"]

    def by_atoll(url: str, **options: Any) -> Iterator[Any]:
        from atoll.torch._rendezvous import rendezvous

        return rendezvous(url, **options)

    def by_either(url: str, **options: Any) -> Iterator[Any]:
        has_rank = "rank=" in url or os.environ.get("RANK")
        if os.environ.get("ATOLL_INVITE") and not (has_rank and os.environ.get("MASTER_ADDR")):
            return by_atoll(url, **options)
        return by_variables(url, **options)

    handlers.update(atoll=by_atoll, env=by_either)
