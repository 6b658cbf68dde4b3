"""Token sequences stored as a prefix tree, so that a shared prefix exists once."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

ROOT = -1


@dataclass(frozen=True)
class Span:
    """Work for one forward pass: compute the last `new_count` nodes of `path`, which starts at the root."""

    path: Sequence[int]
    new_count: int

    @property
    def new_nodes(self) -> Sequence[int]:
        return self.path[len(self.path) - self.new_count :]


class TokenTree:
    """Nodes are small integers; those that `keep_only` frees are used again."""

    def __init__(self) -> None:
        self.tokens: list[int] = []
        self._children: dict[tuple[int, int], int] = {}
        self._free: list[int] = []

    def __len__(self) -> int:
        return len(self._children)

    def follow(self, path: list[int], sequence: Sequence[int]) -> None:
        """Lengthen `path`, the nodes of a prefix of `sequence`, as far as nodes exist."""
        node = path[-1] if path else ROOT
        for token in sequence[len(path) :]:
            child = self._children.get((node, token))
            if child is None:
                return
            path.append(node := child)

    def grow(self, path: list[int], sequence: Sequence[int], limit: int | None = None) -> int:
        """Like `follow`, then add up to `limit` missing nodes. Returns how many were added."""
        self.follow(path, sequence)
        missing = sequence[len(path) :][:limit]
        for token in missing:
            if self._free:
                node = self._free.pop()
                self.tokens[node] = token
            else:
                node = len(self.tokens)
                self.tokens.append(token)
            self._children[path[-1] if path else ROOT, token] = node
            path.append(node)
        return len(missing)

    def keep_only(self, paths: Iterable[Sequence[int]]) -> None:
        live = {node for path in paths for node in path}
        self._free.extend(node for node in self._children.values() if node not in live)
        self._children = {edge: node for edge, node in self._children.items() if node in live}
