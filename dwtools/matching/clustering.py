"""From links between records to clusters. The surest link comes first, and each is judged by the two whole clusters.

This cannot be set-based, since each merge changes what the next link would join. It sees only linked records.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

Link = tuple[int, int]
Levels = tuple[int, ...]  # how well each field agrees. Higher is better, and -1 says nothing.
Veto = Callable[[Levels, int, int], str | None]  # why not to merge, given also the fields that each side has, as bits

UNSURE = "The evidence is too weak."
AMBIGUOUS = "One of them matches two records that differ from each other."
_CLEAR_LEAD = 4.0  # bits of weight, by which a record's best match must beat a rival


class Scored(NamedTuple):
    one: int
    other: int
    weight: float  # the odds of a match, in bits
    levels: Levels


@dataclass(frozen=True)
class Evidence:
    """What scoring has found, and the veto rules that go with it."""

    pairs: Sequence[Scored] = ()  # the weightiest first
    filled: Sequence[int] = ()  # by a record's number, the fields that it has, as bits
    veto: Veto = lambda levels, ours, theirs: None
    compared: int = 0  # pairs, with those that weighed too little to be kept
    final_vetoes: Sequence[str] = ()  # those that are no question for a steward


@dataclass
class _Cluster:
    members: list[int]
    filled: int
    levels: dict[int, Levels] = field(default_factory=dict)  # the best agreement with each other cluster
    barred: set[int] = field(default_factory=set)  # records that a steward keeps out


class Clusters:
    """A union-find of records. A cluster is known by one of its members, its root."""

    def __init__(self, evidence: Evidence, apart: Iterable[Link]) -> None:
        self._evidence = evidence
        self._roots: dict[int, int] = {}
        self._clusters: dict[int, _Cluster] = {}
        for one, other, _, levels in evidence.pairs:
            self._of(one).levels[other] = self._of(other).levels[one] = levels
        for one, other in apart:
            self._of(one).barred.add(other)
            self._of(other).barred.add(one)

    def root(self, record: int) -> int:
        return self._roots.get(record, record)

    def _of(self, record: int) -> _Cluster:
        if (root := self.root(record)) not in self._clusters:
            self._clusters[root] = _Cluster([root], self._evidence.filled[root] if self._evidence.filled else 0)
        return self._clusters[root]

    def is_barred(self, one: int, other: int) -> bool:
        """Return whether a steward has parted any two members of these records' clusters."""
        return any(self.root(record) == self.root(other) for record in self._of(one).barred)

    def veto(self, one: int, other: int) -> str | None:
        """Return why not to merge two records' clusters, if there is a reason. They must have been compared."""
        ours = self._of(one)
        theirs = self._of(other)
        return self._evidence.veto(ours.levels[self.root(other)], ours.filled, theirs.filled)

    def join(self, one: int, other: int) -> None:
        """Merge two records' clusters, unless a steward has parted any two of their members."""
        if self.root(one) == self.root(other) or self.is_barred(one, other):
            return
        lost, root = sorted((self.root(one), self.root(other)), key=lambda root: len(self._of(root).members))
        kept = self._clusters[root]
        gone = self._clusters.pop(lost)
        self._roots.update(dict.fromkeys(gone.members, root))
        kept.members += gone.members
        kept.filled |= gone.filled
        kept.barred |= gone.barred
        for third, levels in gone.levels.items():
            theirs = self._clusters[third].levels
            del theirs[lost]
            if third != root:
                theirs[root] = kept.levels[third] = tuple(map(max, levels, kept.levels.get(third, levels)))

    def firsts(self) -> dict[int, int]:
        """Return the first member of the cluster of each record that is not alone."""
        groups = [(min(each.members), each.members) for each in self._clusters.values() if len(each.members) > 1]
        return {member: first for first, members in groups for member in members}


def cluster(
    evidence: Evidence, sure: Sequence[Link], apart: Sequence[Link], merge_weight: float, review_weight: float
) -> tuple[Clusters, list[tuple[Scored, str]]]:
    """Return the clusters, and the pairs for a steward to review, each with the reason.

    Args:
        evidence: The scored pairs.
        sure: Links that need no score: a steward's, and those of exact rules.
        apart: Records that a steward has parted.
        merge_weight: From which weight a pair is merged, unless it is vetoed.
        review_weight: From which weight a pair that was not merged is shown.
    """
    strong = [pair for pair in evidence.pairs if pair.weight >= merge_weight]
    clusters = _grow(evidence, sure, apart, strong)
    if ambiguous := _ambiguous(evidence, clusters, strong):
        # Records that fit the same clusters may still be copies of one another.
        strong = [pair for pair in strong if ambiguous.get(pair.one) == ambiguous.get(pair.other)]
        clusters = _grow(evidence, sure, apart, strong)
    return clusters, _to_review(evidence, clusters, merge_weight, review_weight)


def _grow(evidence: Evidence, sure: Sequence[Link], apart: Sequence[Link], waiting: Sequence[Scored]) -> Clusters:
    """Merge along the sure links, and then the `waiting` pairs. A later member may lift a veto, so those try again."""
    clusters = Clusters(evidence, apart)
    for link in sure:
        clusters.join(*link)
    while True:
        vetoed = []
        for pair in waiting:
            if clusters.root(pair.one) == clusters.root(pair.other):
                continue
            if clusters.veto(pair.one, pair.other):
                vetoed.append(pair)
            else:
                clusters.join(pair.one, pair.other)
        if len(vetoed) in (0, len(waiting)):
            return clusters
        waiting = vetoed


def _ambiguous(evidence: Evidence, clusters: Clusters, strong: Sequence[Scored]) -> dict[int, frozenset[int]]:
    """Return the records that fit another cluster about as well as their own, each with all those clusters."""
    clean = [p for p in strong if not evidence.veto(p.levels, evidence.filled[p.one], evidence.filled[p.other])]
    contested = set[int]()
    for one, other, _, _ in clean:
        if clusters.root(one) != clusters.root(other):
            contested.update((one, other))
    fits: dict[int, dict[int, float]] = defaultdict(dict)  # by record and cluster, the best weight
    for pair in clean:
        for record, partner in ((pair.one, pair.other), (pair.other, pair.one)):
            # Only a partner that says more can place a record: the one that lacks a value is the bridge.
            if record in contested and evidence.filled[partner] & ~evidence.filled[record]:
                fits[record].setdefault(clusters.root(partner), pair.weight)
    found = {}
    for record, weights in fits.items():
        least = max(weights.values()) - _CLEAR_LEAD
        roots = frozenset(root for root, weight in weights.items() if weight > least)
        if len(roots) > 1:
            found[record] = roots
    return found


def _to_review(
    evidence: Evidence, clusters: Clusters, merge_weight: float, review_weight: float
) -> list[tuple[Scored, str]]:
    """Return the best pair between any two clusters that may be one, and why it was not merged."""
    doubtful: dict[frozenset[int], tuple[Scored, str]] = {}
    for pair in evidence.pairs:
        roots = frozenset((clusters.root(pair.one), clusters.root(pair.other)))
        if pair.weight < review_weight or len(roots) == 1 or roots in doubtful or clusters.is_barred(*roots):
            continue
        unless_vetoed = AMBIGUOUS if pair.weight >= merge_weight else UNSURE
        doubtful[roots] = pair, clusters.veto(*roots) or unless_vetoed
    return [(pair, why) for pair, why in doubtful.values() if why not in evidence.final_vetoes]
