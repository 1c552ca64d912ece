"""Promise 6: a dimension is what a naive model makes of its observations, however they are ordered and batched."""

from datetime import datetime
from itertools import groupby, pairwise

import pyarrow as pa
from conftest import rows_of
from hypothesis import given
from hypothesis import strategies as st

import dwtools as dw

OPEN = datetime(9999, 12, 31)
COLUMNS = ("two", "extra", "zero", "one", "three", "six", "four")
TYPES = {"type0": "zero", "type1": "one", "type3": "three", "type6": "six", "type4": "four", "type5": True}
HOW = {"key": "id", "reason": "why", "type7": True, "max_delete": 1.0, **TYPES}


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


def model(observations):
    versions, profiles = [], []
    for id, own in groupby(sorted(observations, key=lambda o: o[:3]), lambda o: o[0]):
        seen = [o[1:] for o in own]

        def told(name, seen=seen):
            return [(corrects, values[name]) for _, corrects, values in seen if values and name in values] or [
                (0, None)
            ]

        three = told("three")
        replaced = [a for (_, a), (corrects, b) in pairwise(three) if a != b and not corrects and a != three[-1][1]]
        whole = (told("zero")[0][1], *(told(n)[-1][1] for n in ("one", "three", "six", "four")), [None, *replaced][-1])
        for start, end, values in spans(seen, ("two", "extra", "six")):
            versions.append((id, start, end, end == OPEN, *map(values.get, ("two", "extra", "six")), *whole))
        profiles += [(id, start, end, values.get("four")) for start, end, values in spans(seen, ("four",))]
    return versions, profiles


def stored(db, name):
    def read(table, columns):
        return rows_of(db.table(table).to_arrow().select(columns.split()))

    mini = dict(read(f"{name}_mini", "dw_key four"))
    period = "id dw_valid_from dw_valid_to"
    rows = read(
        name,
        f"{period} dw_is_current two extra six zero one three dw_current_six dw_mini_key dw_previous_three dw_key "
        "dw_durable_key",
    )
    assert len({row[-2] for row in rows}) == len(rows)
    assert len({row[0] for row in rows}) == len({row[-1] for row in rows}) == len({(r[0], r[-1]) for r in rows})
    versions = [(*row[:11], mini[row[11]], row[12]) for row in rows]
    profiles = [(*row[:3], mini[row[3]]) for row in read(f"{name}_mini_history", f"{period} dw_mini_key")]
    return sorted(versions, key=lambda row: row[:2]), sorted(profiles, key=lambda row: row[:2])


def table(rows, columns):
    kinds = {"id": pa.int64(), "at": pa.timestamp("us"), "gone": pa.bool_()}
    return pa.Table.from_pylist(rows, pa.schema({n: kinds.get(n, pa.string()) for n in ("id", "why", *columns)}))


def why(corrects):
    return "correction" if corrects else "update"


usually = st.sampled_from([True, True, True, False])
values = st.fixed_dictionaries({name: st.sampled_from(["a", "a", "a", "b", None]) for name in COLUMNS})
carried = st.one_of(st.just(COLUMNS), st.lists(st.sampled_from(COLUMNS), min_size=4, unique=True))
names = iter(f"dim{n}" for n in range(10**6))


@given(
    st.dictionaries(
        st.tuples(st.integers(1, 4), st.integers(1, 7), usually.map(lambda usual: not usual)),
        st.tuples(values, usually, st.integers(0, 3)),
        min_size=12,
        max_size=24,
    ),
    st.lists(carried, min_size=4, max_size=4),
    st.permutations([0, 1, 2, 3, 0]),
)
def test_dated_changes(db, changes, shapes, order):
    name, how = next(names), HOW | {"effective": "at", "deleted": "gone"}
    dw.scd(table([], (*COLUMNS, "at", "gone")), db.table(name), **how)
    observations = set()
    for batch in order:
        rows = []
        for (id, date, corrects), (row, is_live, own) in changes.items():
            if own == batch:
                gone = not is_live and not corrects
                rows.append({"id": id, "at": day(date), "why": why(corrects), "gone": gone, **row})
                observations.add((id, day(date), corrects, None if gone else tuple((n, row[n]) for n in shapes[batch])))
        result = dw.scd(table(rows, (*shapes[batch], "at", "gone")), db.table(name), **how)
        assert (result.ok, result.read) == (True, len(rows))
        assert stored(db, name) == model([(*o[:3], o[3] and dict(o[3])) for o in observations])


@st.composite
def snapshots(draw):
    """Six dates, on which each key mostly stays as it was."""
    found, rows = [], {}
    for date in range(1, 7):
        rows = {id: rows[id] if id in rows and draw(usually) else (not draw(usually), draw(values)) for id in range(6)}
        present = {id: row for id, row in rows.items() if draw(usually)}
        found.append((day(date), present, draw(carried) if not draw(usually) else COLUMNS, draw(usually)))
    return draw(st.permutations([*found, draw(st.sampled_from(found))]))


@given(snapshots())
def test_snapshots(db, snapshots):
    name, observations = next(names), {}
    dw.scd(table([], COLUMNS), db.table(name), **HOW)
    for time, present, shape, is_complete in snapshots:
        rows = [{"id": id, "why": why(corrects), **row} for id, (corrects, row) in present.items()]
        dw.scd(table(rows, shape), db.table(name), as_of=time, missing="delete" if is_complete else "keep", **HOW)
        observations |= {(id, time): (False, None) for id in range(6) if is_complete}
        observations |= {(id, time): (why, {n: row[n] for n in shape}) for id, (why, row) in present.items()}
        assert stored(db, name) == model([(*when, *what) for when, what in observations.items()])
