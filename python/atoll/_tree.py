"""Arrays in nested lists, tuples and dicts."""

from collections.abc import Iterator
from typing import Any


def flatten(tree: Any, path: str = "params") -> Iterator[tuple[str, Any]]:
    """Each leaf with its path. Keys are sorted, so that the order of a dict does not matter."""
    if isinstance(tree, dict):
        for key in sorted(tree, key=repr):
            yield from flatten(tree[key], f"{path}[{key!r}]")
    elif isinstance(tree, list | tuple):
        for index, branch in enumerate(tree):
            yield from flatten(branch, f"{path}[{index}]")
    elif tree is not None:
        yield path, tree


def rebuild(tree: Any, leaves: Iterator[Any]) -> Any:
    """A tree of the same form, with other leaves in the order of `flatten`."""
    if isinstance(tree, dict):
        copy = tree.copy()
        for key in sorted(tree, key=repr):
            copy[key] = rebuild(tree[key], leaves)
        return copy
    if isinstance(tree, list | tuple):
        branches = [rebuild(branch, leaves) for branch in tree]
        return getattr(tree, "_make", type(tree))(branches)
    return None if tree is None else next(leaves)
