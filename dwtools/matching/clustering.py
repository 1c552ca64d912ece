"""From links between records to clusters. The surest link comes first, and each is judged by the two whole clusters.

This cannot be set-based, since each merge changes what the next link would join. It sees only linked records.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

Link = tuple[int, int]
Levels = tuple[int, ...]  # how well each field agrees. Higher is better, and -1 says nothing.
Judge = Callable[[Levels, int, int], str | None]  # why not to merge, given also the fields that each side has, as bits

UNSURE = "The evidence is too weak."
TORN = "One of them matches two records that differ from each other."
_CLEAR_LEAD = 4.0  # bits of weight, by which a record's best match must beat a rival


class Scored(NamedTuple):
    one: int
    other: int
    weight: float  # the odds of a match, in bits
    levels: Levels


@dataclass(frozen=True)
class Evidence:
    pairs: Sequence[Scored] = ()  # the weightiest first
    filled: Sequence[int] = ()  # by a record's number, the fields that it has, as bits
    judge: Judge = lambda levels, ours, theirs: None
    compared: int = 0  # pairs, with those that weighed too little to be kept
    settled: Sequence[str] = ()  # the doubts that are no question for a steward


@dataclass
class _Cluster:
    members: list[int]
    filled: int
    levels: dict[int, Levels] = field(default_factory=dict)  # the best agreement with each other cluster
    barred: set[int] = field(default_factory=set)  # records that a steward keeps out


class Clusters:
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
        return any(self.root(record) == self.root(other) for record in self._of(one).barred)

    def doubt(self, one: int, other: int) -> str | None:
        """Of two records in different clusters, which have been compared."""
        ours = self._of(one)
        theirs = self._of(other)
        return self._evidence.judge(ours.levels[self.root(other)], ours.filled, theirs.filled)

    def join(self, one: int, other: int) -> None:
        """Unless a steward has parted any two of their members."""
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
        """The first member of the cluster of each record that is not alone."""
        groups = [(min(each.members), each.members) for each in self._clusters.values() if len(each.members) > 1]
        return {member: first for first, members in groups for member in members}


def cluster(
    evidence: Evidence, sure: Sequence[Link], apart: Sequence[Link], merges: float, shows: float
) -> tuple[Clusters, list[tuple[Scored, str]]]:
    """The clusters, and the best doubtful pair between any two. A pair `merges`, or `shows`, from that weight on."""
    strong = [pair for pair in evidence.pairs if pair.weight >= merges]
    clusters = _grow(evidence, sure, apart, strong)
    if torn := _torn(evidence, clusters, strong):
        # Records that are torn alike may still be copies of one another.
        strong = [pair for pair in strong if torn.get(pair.one) == torn.get(pair.other)]
        clusters = _grow(evidence, sure, apart, strong)
    doubtful: dict[frozenset[int], tuple[Scored, str]] = {}
    for pair in evidence.pairs:
        roots = frozenset((clusters.root(pair.one), clusters.root(pair.other)))
        if pair.weight >= shows and len(roots) == 2 and roots not in doubtful and not clusters.is_barred(*roots):
            doubtful[roots] = pair, clusters.doubt(*roots) or (TORN if pair.weight >= merges else UNSURE)
    return clusters, [(pair, why) for pair, why in doubtful.values() if why not in evidence.settled]


def _grow(evidence: Evidence, sure: Sequence[Link], apart: Sequence[Link], waiting: Sequence[Scored]) -> Clusters:
    clusters = Clusters(evidence, apart)
    for link in sure:
        clusters.join(*link)
    while True:  # a later member may settle a doubt
        refused = []
        for pair in waiting:
            if clusters.root(pair.one) == clusters.root(pair.other):
                continue
            if clusters.doubt(pair.one, pair.other):
                refused.append(pair)
            else:
                clusters.join(pair.one, pair.other)
        if len(refused) in (0, len(waiting)):
            return clusters
        waiting = refused


def _torn(evidence: Evidence, clusters: Clusters, strong: Sequence[Scored]) -> dict[int, frozenset[int]]:
    """The records that fit another cluster about as well as their own, each with those clusters."""
    fits: dict[int, dict[int, float]] = defaultdict(dict)
    rivals: dict[int, set[int]] = defaultdict(set)
    clean = [p for p in strong if not evidence.judge(p.levels, evidence.filled[p.one], evidence.filled[p.other])]
    for one, other, _, _ in clean:
        if clusters.root(one) != clusters.root(other):
            rivals[one].add(clusters.root(other))
            rivals[other].add(clusters.root(one))
    for pair in clean:
        for record, partner in ((pair.one, pair.other), (pair.other, pair.one)):
            # Only a partner that says more can place a record: the one that lacks a value is the bridge.
            if record in rivals and evidence.filled[partner] & ~evidence.filled[record]:
                fits[record].setdefault(clusters.root(partner), pair.weight)
    close = {
        record: frozenset(root for root, weight in weights.items() if weight > max(weights.values()) - _CLEAR_LEAD)
        for record, weights in fits.items()
    }
    return {record: roots for record, roots in close.items() if len(roots) > 1}
