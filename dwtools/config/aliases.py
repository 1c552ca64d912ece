"""How far a YAML document's aliases expand, measured without expanding them."""

from ruamel.yaml.nodes import MappingNode, Node, ScalarNode

MOST_ADDED = 250_000  # values that aliases may add to a file
MOST_DEPTH = 100
_CHARACTERS = 100  # of a long text count as one value


class ExpansionError(Exception):
    def __init__(self, node: Node, why: str) -> None:
        self.node = node
        self.why = why


def check_expansion(document: Node) -> None:
    """Raise an error if the document contains itself, or its aliases make it too large or too deep."""
    _Expansion().of(document, 1)


class _Expansion:
    def __init__(self) -> None:
        self._measured: dict[int, tuple[int, int]] = {}
        self._open: set[int] = set()
        self._added = 0

    def of(self, node: Node, level: int) -> tuple[int, int]:
        """Return a node's size and depth once expanded. An alias is the very node that its anchor is on."""
        if id(node) in self._open:
            raise ExpansionError(node, "this anchor is used inside itself. Take that out")
        is_alias = id(node) in self._measured
        if not is_alias and level <= MOST_DEPTH:
            self._measured[id(node)] = self._measure(node, level)
        size, depth = self._measured.get(id(node), (1, 1))
        if level + depth - 1 > MOST_DEPTH:
            raise ExpansionError(node, f"values are nested more than {MOST_DEPTH} deep. Nest fewer")
        if is_alias:
            self._added += size
        if self._added > MOST_ADDED:
            why = f"the aliases (*) of this anchor and others add more than {MOST_ADDED:,} values to the file"
            raise ExpansionError(node, f"{why}. Use fewer aliases inside anchors")
        return size, depth

    def _measure(self, node: Node, level: int) -> tuple[int, int]:
        if isinstance(node, ScalarNode):
            return 1 + len(node.value) // _CHARACTERS, 1
        children = [part for pair in node.value for part in pair] if isinstance(node, MappingNode) else node.value
        self._open.add(id(node))
        measures = [self.of(child, level + 1) for child in children]
        self._open.remove(id(node))
        return 1 + sum(size for size, _ in measures), 1 + max((depth for _, depth in measures), default=0)
