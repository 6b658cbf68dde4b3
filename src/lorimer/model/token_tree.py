"""This module stores token sequences as a prefix tree, so that a shared prefix exists once."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

ROOT = -1


@dataclass(frozen=True)
class Span:
    """A Span asks a forward pass to compute the last `new_count` nodes of a path from the root."""

    path: Sequence[int]
    new_count: int

    @property
    def new_positions(self) -> range:
        return range(len(self.path) - self.new_count, len(self.path))

    @property
    def new_nodes(self) -> Sequence[int]:
        return self.path[len(self.path) - self.new_count :]


class TokenTree:
    """A TokenTree's nodes are small integers. Those that `keep_only` frees are used again.

    A token may be any integer, so a caller can tell images apart by giving their placeholders other ones.
    """

    def __init__(self) -> None:
        self._children: dict[tuple[int, int], int] = {}  # by the parent node and the child's token
        self._free_nodes: list[int] = []

    def __len__(self) -> int:
        return len(self._children)

    def follow(self, path: list[int], sequence: Sequence[int]) -> None:
        """Lengthen `path`, which holds the nodes of a prefix of `sequence`, as far as nodes exist."""
        node = path[-1] if path else ROOT
        for token in sequence[len(path) :]:
            child = self._children.get((node, token))
            if child is None:
                return
            path.append(child)
            node = child

    def grow(self, path: list[int], sequence: Sequence[int], limit: int | None = None) -> int:
        """Do what `follow` does, then add up to `limit` missing nodes, and return how many were added."""
        self.follow(path, sequence)
        missing = sequence[len(path) :][:limit]
        for token in missing:
            # With no free node, every node that was ever made is in use.
            node = self._free_nodes.pop() if self._free_nodes else len(self._children)
            parent = path[-1] if path else ROOT
            self._children[parent, token] = node
            path.append(node)
        return len(missing)

    def keep_only(self, paths: Iterable[Iterable[int]]) -> None:
        """Free every node that is on none of these paths."""
        kept = {node for path in paths for node in path}
        self._free_nodes.extend(node for node in self._children.values() if node not in kept)
        self._children = {edge: node for edge, node in self._children.items() if node in kept}
