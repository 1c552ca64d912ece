"""Promise 6: a dimension is what a naive model makes of its observations, however they are ordered and batched."""

from collections import namedtuple
from contextlib import closing
from datetime import datetime
from functools import cache
from itertools import groupby, pairwise
from random import Random

import duckdb
import pyarrow as pa
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import dwtools as dw
from tests.support.databases import rows_of
from tests.support.helpers import UNSHRUNK

OPEN = datetime(9999, 12, 31)
COLUMNS = ("two", "extra", "zero", "one", "three", "six", "four")
HOW = {"key": "id", "reason": "why", "max_delete": 1.0, "gone": COLUMNS}  # a batch may lack any column
HOW |= {"type0": "zero", "type1": "one", "type3": "three", "type6": "six", "type7": True}
Sort = namedtuple("Sort", "has_mini is_patchy is_shuffled")
SORTS = st.builds(Sort, st.booleans(), st.booleans(), st.booleans())
names = iter(f"dim{n}" for n in range(10**6))


def day(number):
    return datetime(2026, 3, number)


def spans(seen, tracked):
    """[start, end, values] for each version. An observation is (time, corrects, values), and None means deleted."""
    found, state = [], {}
    for time, corrects, values in seen:
        is_live = bool(found) and found[-1][1] == OPEN
        differs = values is None or any(state[n] != v for n, v in values.items() if n in tracked and n in state)
        state |= values or {}
        if is_live and differs and not corrects:
            found[-1][1], is_live = time, False
        if is_live:
            found[-1][2] = dict(state)
        elif values is not None:
            found.append([time, OPEN, dict(state)])
    merged = []
    for span in found:
        if (
            merged
            and merged[-1][1] == span[0]
            and all(span[2][n] == v for n, v in merged[-1][2].items() if n in tracked)
        ):
            merged[-1][1:] = span[1:]
        else:
            merged.append(span)
    return merged


def told(seen, name):
    return [(corrects, values[name]) for _, corrects, values in seen if values and name in values] or [(False, None)]


def model(observations, has_mini):
    """An observation is (key, time, corrects, values)."""
    versions, profiles = [], []
    for id, own in groupby(sorted(observations, key=lambda o: o[:3]), lambda o: o[0]):
        seen = [observation[1:] for observation in own]
        three = told(seen, "three")
        replaced = [a for (_, a), (corrects, b) in pairwise(three) if a != b and not corrects and a != three[-1][1]]
        present = [told(seen, name)[-1][1] for name in ("one", "three", "six", "four")]
        whole = (told(seen, "zero")[0][1], [None, *replaced][-1], *present)
        for start, end, values in spans(seen, ("two", "extra", "six")):
            versions.append((id, start, end, end == OPEN, *map(values.get, ("two", "extra", "six")), *whole))
        profiles += [(id, start, end, values.get("four")) for start, end, values in spans(seen, ("four",))]
    return versions, profiles * has_mini


def stored(db, name, has_mini):
    @cache
    def whole(table):
        if db.engine != "duckdb":
            return db.table(table).to_arrow()
        with closing(duckdb.connect(db.url.database)) as connection:  # which is far quicker, for 50 examples
            return connection.table(table).to_arrow_table()

    def read(table, columns):
        return sorted(rows_of(whole(table).select(columns.split())), key=lambda row: row[:2])

    keys = read(name, "dw_key id dw_durable_key")
    assert len({key for key, _, _ in keys}) == len(keys)
    assert len({row[1] for row in keys}) == len({row[2] for row in keys}) == len({row[1:] for row in keys})
    period = "id dw_valid_from dw_valid_to"
    columns = f"{period} dw_is_current two extra six zero dw_previous_three one three dw_current_six"
    if not has_mini:
        return read(name, f"{columns} four"), []
    mini = dict(read(f"{name}_mini", "dw_key four"))
    tables = read(name, f"{columns} dw_mini_key"), read(f"{name}_mini_history", f"{period} dw_mini_key")
    return tuple([(*row[:-1], mini[row[-1]]) for row in rows] for rows in tables)


class Story:
    """Eight keys whose values drift over six days, in a dimension that is of one of several sorts."""

    def __init__(self, db, random, sort, *more, **how):
        self.db, self.random, self.more, self.name = db, random, more, next(names)
        self.has_mini, self.is_patchy, self.is_shuffled = sort
        self.how = HOW | how | ({"type4": "four", "type5": True} if self.has_mini else {"type1": ["one", "four"]})
        self.load([], COLUMNS)

    def days(self):
        pick, rows = self.random, dict.fromkeys(range(8), (False, dict.fromkeys(COLUMNS, "a")))
        for number in range(1, 7):
            for id in rows:
                if pick.random() < 0.5:
                    edits = {name: pick.choice(["a", "b", None]) for name in pick.choices(["two", *COLUMNS], k=2)}
                    rows[id] = (pick.random() < 0.25, rows[id][1] | edits)
            yield day(number), dict(rows)

    def shape(self):
        return self.random.sample(COLUMNS, 5) if self.is_patchy and self.random.random() < 0.4 else COLUMNS

    def deliver(self, batches):
        """One of them comes twice."""
        batches = [*batches, self.random.choice(batches)]
        return self.random.sample(batches, len(batches)) if self.is_shuffled else batches

    def load(self, rows, shape, **how):
        kinds = {"id": pa.int64(), "at": pa.timestamp("us"), "gone": pa.bool_()}
        schema = pa.schema({name: kinds.get(name, pa.string()) for name in ("id", "why", *shape, *self.more)})
        result = dw.scd(pa.Table.from_pylist(rows, schema), self.db.table(self.name), **self.how, **how)
        assert (result.ok, result.read) == (True, len(rows))

    def check(self, observations):
        assert stored(self.db, self.name, self.has_mini) == model(observations, self.has_mini)


def row(id, corrects, values):
    return {"id": id, "why": "correction" if corrects else "update", **values}


@UNSHRUNK
@given(seed=st.integers(0), sort=SORTS)
@example(seed=1, sort=Sort(has_mini=False, is_patchy=False, is_shuffled=False))
@example(seed=2, sort=Sort(has_mini=True, is_patchy=True, is_shuffled=True))
@pytest.mark.thorough
def test_dated_changes(main_db, seed, sort):
    random = Random(seed)
    story, batches = Story(main_db, random, sort, "at", "gone", effective="at", deleted="gone"), [[] for _ in range(6)]
    for time, rows in story.days():
        for id, (corrects, values) in rows.items():
            changes = [(id, time, corrects, values)] if random.random() < 0.8 or corrects else [(id, time, False, None)]
            changes += [(id, time, False, values | {"two": "wrong"})] * (corrects and random.random() < 0.3)
            for change in changes * (random.random() < 0.7):
                batches[random.randrange(6) if story.is_shuffled else time.day - 1].append(change)
    seen = {}
    for changes, shape in story.deliver([(changes, story.shape()) for changes in batches]):
        story.load([row(id, fix, v or {}) | {"at": time, "gone": v is None} for id, time, fix, v in changes], shape)
        seen |= {change[:3]: change[3] and {name: change[3][name] for name in shape} for change in changes}
        story.check([(*when, values) for when, values in seen.items()])


@pytest.mark.thorough
@UNSHRUNK
@given(seed=st.integers(0), sort=SORTS)
@example(seed=1, sort=Sort(has_mini=False, is_patchy=False, is_shuffled=False))
@example(seed=2, sort=Sort(has_mini=True, is_patchy=True, is_shuffled=True))
def test_snapshots(main_db, seed, sort):
    random = Random(seed)
    story, snapshots, seen = Story(main_db, random, sort), [], {}
    for time, rows in story.days():
        missing = random.choice(["delete", "delete", "keep"])
        share = random.choice([0.3, 0.8]) if missing == "keep" else 0.85
        snapshots.append((time, {id: rows[id] for id in rows if random.random() < share}, story.shape(), missing))
    for time, rows, shape, missing in story.deliver(snapshots):
        story.load([row(id, *rows[id]) for id in rows], shape, as_of=time, missing=missing)
        seen |= {(id, time): (False, None) for id in range(8) if missing == "delete"}
        seen |= {(id, time): (fix, {name: values[name] for name in shape}) for id, (fix, values) in rows.items()}
        story.check([(*when, *what) for when, what in seen.items()])
