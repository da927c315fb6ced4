"""Arrays in nested lists, tuples and dicts, and in the node types that are registered with JAX."""

import functools
import itertools
import sys
from collections.abc import Callable, Iterator
from typing import Any

BRANCHES = (list, tuple, dict)


def is_branch(x: Any) -> bool:
    return isinstance(x, BRANCHES) or _is_node(type(x))


def _is_node(kind: type) -> bool:
    if (registered := getattr(sys.modules.get("jax.tree_util"), "is_tree_node", None)) is None:
        return False
    return bool(registered(kind)) and not issubclass(kind, (*BRANCHES, type(None)))


def _open(node: Any) -> tuple[dict[Any, Any], Any]:
    """A registered node counts as the dict of its children. Also gives its structure."""
    # A child may be an empty node, or the node's very type, so only the first call is the root's.
    calls = itertools.count()
    pairs, structure = sys.modules["jax.tree_util"].tree_flatten_with_path(
        node, is_leaf=lambda _: next(calls) > 0
    )
    return {_key_of(entry): child for (entry,), child in pairs}, structure


def _key_of(entry: Any) -> Any:
    names = (name for name in ("name", "key", "idx") if hasattr(entry, name))
    return getattr(entry, name) if (name := next(names, None)) else str(entry)


def flatten(tree: Any, path: str = "params") -> Iterator[tuple[str, Any]]:
    """Each leaf with its path. Keys are sorted, so that the order of a dict does not matter."""
    if isinstance(tree, dict):
        for key in sorted(tree, key=repr):
            yield from flatten(tree[key], f"{path}[{key!r}]")
    elif isinstance(tree, list | tuple):
        for index, branch in enumerate(tree):
            yield from flatten(branch, f"{path}[{index}]")
    elif _is_node(type(tree)):
        yield from flatten(_open(tree)[0], path)
    elif tree is not None:
        yield path, tree


def unfold(tree: Any) -> tuple[str, list[Any]]:
    """The leaves' paths as one text, and the leaves."""
    if is_flat(tree):
        if type(tree) is list:
            return _form_of_list(len(tree)), tree.copy()
        form, keys = _form_of_dict(tuple(tree))
        return form, [tree[key] for key in keys]
    named = list(flatten(tree, ""))
    return " ".join(path for path, _ in named), [leaf for _, leaf in named]


def is_flat(tree: Any) -> bool:
    """Whether it is a list of leaves, or a dict of them by name, which need no walk."""
    if isinstance(tree, dict) and set(map(type, tree)) == {str}:
        kinds = set(map(type, tree.values()))
    elif type(tree) is list:
        kinds = set(map(type, tree))
    else:
        return False
    return not any(issubclass(kind, (*BRANCHES, type(None))) or _is_node(kind) for kind in kinds)


@functools.lru_cache(32)
def _form_of_list(length: int) -> str:
    return " ".join(path for path, _ in flatten([0] * length, ""))


@functools.lru_cache(32)
def _form_of_dict(keys: tuple[str, ...]) -> tuple[str, tuple[str, ...]]:
    paths, ordered = zip(*flatten({key: key for key in keys}, ""), strict=True)
    return " ".join(paths), ordered


def rebuild(tree: Any, leaves: Iterator[Any]) -> Any:
    """A tree of the same form, with other leaves in the order of `flatten`."""
    if type(tree) is list and is_flat(tree):
        return list(itertools.islice(leaves, len(tree)))
    if isinstance(tree, dict):
        copy = tree.copy()
        for key in sorted(tree, key=repr):
            copy[key] = rebuild(tree[key], leaves)
        return copy
    if isinstance(tree, list | tuple):
        branches = [rebuild(branch, leaves) for branch in tree]
        return getattr(tree, "_make", type(tree))(branches)
    if _is_node(type(tree)):
        children, structure = _open(tree)
        return structure.unflatten(rebuild(children, leaves).values())
    return None if tree is None else next(leaves)


def to_json(tree: Any, leaf: Callable[[Any], Any], exact: bool = False) -> Any:
    """Its form, with the types of its keys. `leaf` gives anything but a dict or None. If `exact`,
    it also gets the keys, and subclasses of the branches."""
    if not exact and _is_node(type(tree)):
        tree = _open(tree)[0]
    if type(tree) not in BRANCHES and (exact or not isinstance(tree, BRANCHES)):
        return None if tree is None else leaf(tree)
    if isinstance(tree, dict):
        key = leaf if exact else _plain
        return {
            "dict": [[to_json(k, key, exact), to_json(v, leaf, exact)] for k, v in tree.items()]
        }
    return {"list" if isinstance(tree, list) else "tuple": [to_json(b, leaf, exact) for b in tree]}


def from_json(node: Any, leaf: Callable[[Any], Any], exact: bool = False) -> Any:
    if not isinstance(node, dict):
        return None if node is None else leaf(node)
    if "dict" in node:
        key = leaf if exact else _plain
        return {from_json(k, key, exact): from_json(v, leaf, exact) for k, v in node["dict"]}
    kind = list if "list" in node else tuple
    return kind(from_json(branch, leaf, exact) for branch in node[kind.__name__])


def _plain(key: Any) -> Any:
    if not isinstance(key, str | int | float):
        raise TypeError(f"a key that is sent must be text, a number or a tuple, not {key!r}")
    return key
