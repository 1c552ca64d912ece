"""Transaction facts: lookups, placeholders and re-keying."""

import json
import threading
from datetime import UTC, date, datetime
from decimal import Decimal

import pandas as pd
import pyarrow as pa
import pytest

import dwtools as dw
from tests.support.helpers import counts, frame, notes


def day(n):
    return datetime(2026, 3, n)


def patients(db, *rows, **how):
    """Dated changes: id, day and city."""
    data = frame(*((id, day(n), city) for id, n, city in rows), names="id since city")
    return dw.scd(data, db.table("dim"), key="id", effective="since", **how)


def visits(db, *rows, unknown="infer", table="fact", **how):
    """Id, patient and day."""
    data = pa.table(
        [[r[0] for r in rows], [r[1] for r in rows], [r[2] and day(r[2]) for r in rows]],
        pa.schema({"id": pa.int64(), "patient": pa.int64(), "started": pa.timestamp("us")}),
    )
    lookups = {"patient_key": dw.Lookup(db.table("dim"), on="patient", unknown=unknown)}
    return dw.fact(data, db.table(table), key="id", at="started", dimensions=lookups, **{"missing": "keep"} | how)


def star(db, table="fact"):
    """What each fact's version says, by the fact's id."""
    joined = f"{table} f LEFT JOIN dim d ON d.dw_key = f.patient_key"
    rows = db.rows(f"SELECT f.id, coalesce(d.city, d.dw_placeholder) FROM {joined}")
    assert len(dict(rows)) == len(rows)
    return dict(rows)


def test_a_fact_takes_the_version_of_its_own_time(db):
    patients(db, (1, 5, "A"), (1, 10, "B"), (1, 20, "C"), (2, 5, "X"))
    result = visits(db, (1, 1, 1), (2, 1, 9), (3, 1, 10), (4, 1, 25), (5, None, 9), (6, 9, 9), (7, 9, 1), (8, 1, None))
    assert star(db) == {1: "A", 2: "A", 3: "B", 4: "C", 5: "not available", 6: "inferred", 7: "inferred", 8: "C"}
    assert result.to_dict()["lookups"]["patient_key"] == {
        "dimension": "dim", "not_available": 1, "inferred": 2, "unknown": 0, "held": 0, "new_members": 1, "undated": 1,
    }  # fmt: skip
    assert (result.ok, counts(result)) == (True, {"inserted": 8})
    assert db.rows("SELECT id, dw_placeholder FROM dim WHERE dw_placeholder IS NOT NULL") == [
        (None, "not available"),
        (9, "inferred"),
    ]

    inferred = db.value("SELECT dw_key FROM dim WHERE id = 9")
    late = patients(db, (9, 3, "P"), (9, 8, "Q"), (1, 7, "A2"))
    assert (late.completed, late.rekeyed, late.restated, counts(late)) == (1, 2, True, {"inserted": 1, "updated": 2})
    assert star(db) == {1: "A", 2: "A2", 3: "B", 4: "C", 5: "not available", 6: "Q", 7: "P", 8: "C"}
    assert db.rows(f"SELECT city, dw_placeholder FROM dim WHERE dw_key = {inferred}") == [("P", None)]
    assert "2 rows of fact re-keyed" in notes(late)[-1]
    assert db.value("SELECT count(*) FROM dim WHERE dw_audit_key NOT IN (SELECT dw_audit_key FROM dw_audit)") == 0


def test_merged_versions_redirect_to_the_survivor(main_db):
    db = main_db
    patients(db, (1, 1, "A"), (1, 10, "B"), (1, 20, "C"))
    visits(db, (1, 1, 2), (2, 1, 12), (3, 1, 22))
    visits(db, (1, 1, 25), table="other")
    a, b, c = (key for _, key in db.rows("SELECT city, dw_key FROM dim"))
    patients(db, (1, 20, "B"), full=True)
    assert db.rows("SELECT table_name, old_key, new_key FROM dw_redirects") == [("dim", c, b)]
    patients(db, (1, 10, "A"), (1, 20, "A"), full=True)
    assert db.rows("SELECT old_key, new_key FROM dw_redirects") == [(b, a), (c, a)]
    assert (star(db), star(db, "other")) == ({1: "A", 2: "A", 3: "A"}, {1: "A"})


@pytest.mark.thorough
def test_placeholders_are_no_differences(duck):
    source, dim = frame((1, "A"), (2, "B"), names="id city"), duck.table("dim")
    dw.scd(source, dim, key="id", missing="delete", type7=True)
    visits(duck, *((n, n, 1) for n in range(1, 40)), (40, None, 1))
    visits(duck, (1, 99, 1), table="other", unknown="unknown")
    before = duck.rows("SELECT * FROM dim")
    assert len(before) == duck.value("SELECT count(*) FROM dim_current") == 41
    again = dw.scd(source, dim, key="id", missing="delete", type7=True)
    assert (counts(again), again.rows) == ({"unchanged": 2}, 2)
    assert dw.reconcile(source, dim, repair=True).verdict == "equal to its source"
    assert duck.rows("SELECT * FROM dim") == before
    assert dw.diff(source, dim, key="id").ok
    assert dw.diff(source, dim, key="id", method="checksum").ok
    assert dw.as_of(dim, "2999-01-01").count() == len(dw.as_of(dim, "2999-01-01").to_arrow()) == 2
    parent = [{"type": "reference", "column": "id", "to": "dim.id", "action": "suspend"}]
    assert dw.load(frame((1, 0), (7, 0)), duck.table("child"), key="id", screens=parent).held == 1
    with pytest.raises(dw.HaltError, match="has no rows"):
        dw.scd(source.slice(0, 0), dim, key="id", missing="delete")

    dw.scd(frame((7, "G"), names="id city"), dim, key="id", missing="keep")
    assert duck.rows("SELECT dw_key = dw_durable_key, city FROM dim WHERE id = 7") == [(True, "G")]


@pytest.mark.parametrize("unknown", ["unknown", "suspend"])
def test_by_choice_an_unknown_key_waits_otherwise(duck, unknown):
    patients(duck, (1, 1, "A"))
    result = visits(duck, (1, 1, 2), (2, 9, 2), unknown=unknown)
    misses = result.lookups["patient_key"]
    assert (misses.unknown, misses.held, result.ok) == ((1, 0, True) if unknown == "unknown" else (0, 1, False))
    assert star(duck) == {1: "A"} | ({2: "unknown"} if unknown == "unknown" else {})
    assert duck.value("SELECT count(*) FROM dim WHERE id = 9") == 0
    patients(duck, (9, 5, "Z"))
    if unknown == "suspend":
        assert visits(duck, (3, 1, 2), unknown=unknown).reprocessed == 1
    assert star(duck)[2] == "Z"


def test_roles_and_composite_keys(main_db):
    db = main_db
    wards = frame(("N", 1, day(1), "a"), ("N", 1, day(9), "b"), ("N", None, day(1), "c"), names="site no since name")
    dw.scd(wards, db.table("ward"), key=["site", "no"], effective="since")
    stays = frame(
        (1, 1, "N", day(2), 1, day(10)),
        (2, None, "N", day(2), 2, None),
        (3, None, None, day(2), 2, day(3)),
        names="order no site came to_no left",
    )
    lookups = {
        "From Ward": dw.Lookup(db.table("WARD"), on=["NO", "site"]),
        "to:key": {"table": "ward", "on": {"to_no": "no", "site": "site"}, "at": "left"},
    }
    result = dw.fact(stays, db.table("stay"), key="order", at="came", dimensions=lookups)
    said = "(SELECT coalesce(name, dw_placeholder) FROM ward WHERE dw_key = {})".format
    sql = f"""SELECT "order", {said('"From Ward"')}, {said('"to:key"')} FROM stay"""
    assert db.rows(sql) == [(1, "a", "b"), (2, "c", "inferred"), (3, "not available", "inferred")]
    assert result.lookups["to:key"].new_members == 2
    more = frame((None, 2, day(1), "d"), ("N", 1, day(2), "e"), names="site no since name")
    dw.scd(more, db.table("ward"), key=["site", "no"], effective="since")
    assert db.rows(sql) == [(1, "e", "b"), (2, "c", "inferred"), (3, "not available", "d")]
    assert dw.reconcile(stays, db.table("stay")).ok


def test_keys_of_other_types_match_by_value(duck, write):
    dw.scd(frame(("007", "bond"), ("7", "seven"), ("1.50", "half"), names="id city"), duck.table("dim"), key="id")
    lookups = {"patient_key": dw.Lookup("dim", on="p")}
    dw.fact(write("a.csv", "id,p\n1,7\n2,1.50\n"), duck.table("fact"), key="id", dimensions=lookups)
    dw.fact(pd.DataFrame({"id": [1, 2], "p": [7, None]}), duck.table("floats"), key="id", dimensions=lookups)
    assert (star(duck), star(duck, "floats")) == ({1: "seven", 2: "half"}, {1: "seven", 2: "not available"})

    duck.run("DROP TABLE fact", "DROP TABLE floats", "DROP TABLE dim")
    patients(duck, (7, 1, "seven"))
    texts = frame((1, "7"), (2, "007"), (3, "x"), (4, "6.5"), (5, "8"), names="id p")
    result = dw.fact(texts, duck.table("fact"), key="id", dimensions=lookups)
    assert (star(duck), result.held) == ({1: "seven", 5: "inferred"}, 3)
    assert result.first_held[0].reason == "Its p cannot be a key of dim (integer). Correct it."


def test_times_have_zones(duck):
    patients(duck, (1, 1, "A"), (1, 10, "B"))
    lookups = {"patient_key": dw.Lookup("dim", on="p")}
    for name, times, how in (
        ("local", [datetime(2026, 3, 10, 0, 59), datetime(2026, 3, 10, 1)], {"time_zone": "Europe/Berlin"}),
        ("zoned", [datetime(2026, 3, 9, 23, 59, tzinfo=UTC), day(10).replace(tzinfo=UTC)], {"time_zone": "Asia/Tokyo"}),
        ("dates", [date(1, 1, 1), date(9999, 12, 31)], {}),
        ("texts", ["2026-03-10 00:59+01:00", "2026-03-10"], {}),
    ):
        data = pa.table({"id": [1, 2], "p": [1, 1], "t": times})
        dw.fact(data, duck.table(name), key="id", at="t", dimensions=lookups, **how)
        assert star(duck, name) == {1: "A", 2: "B"}
    bad = frame((3, 1, "soon"), names="id p t")
    assert dw.fact(bad, duck.table("texts"), key="id", at="t", dimensions=lookups, missing="keep").held == 1


def test_a_member_with_many_versions_or_a_gap_or_an_overlap(duck):
    changes = [(1, datetime(2026, 3, 1, minute=n), f"v{n}", n == 50) for n in range(60)]
    dw.scd(frame(*changes, names="id since city gone"), duck.table("dim"), key="id", effective="since", deleted="gone")
    duck.run("UPDATE dim SET dw_valid_to = '2030-01-01'", "INSERT INTO dim SELECT * FROM dim WHERE city = 'v3'")
    data = pa.table({"id": range(60), "id2": [1] * 60, "t": [datetime(2026, 3, 1, 0, n, 30) for n in range(60)]})
    dw.fact(data, duck.table("fact"), key="id", at="t", dimensions={"patient_key": dw.Lookup("dim", on="id2")})
    duck.run("DELETE FROM dim WHERE rowid = (SELECT max(rowid) FROM dim)")
    assert star(duck) == {n: f"v{n - (n == 50)}" for n in range(60)}


def test_without_a_time_facts_follow_the_current_version_and_a_postdated_one_waits(duck):
    patients(duck, (1, 1, "A"))
    lookups = {"patient_key": dw.Lookup("dim", on="p")}
    dw.fact(frame((1, 1), names="id p"), duck.table("fact"), key="id", dimensions=lookups)
    soon = frame((1, datetime(2999, 1, 1), "later"), (1, day(2), "B"), names="id since city")
    dw.scd(soon, duck.table("dim"), key="id", effective="since")
    dated = frame((1, 1, datetime(2999, 1, 2)), (2, 1, day(9)), names="id p t")
    dw.fact(dated, duck.table("booked"), key="id", at="t", dimensions=lookups)
    assert (star(duck), star(duck, "booked")) == ({1: "B"}, {1: "later", 2: "B"})


def test_facts_without_a_key_are_re_keyed_too(duck):
    patients(duck, (1, 1, "A"))
    data = frame((1, day(5), Decimal("1.10")), (1, day(5), Decimal("1.10")), (1, day(2), None), names="p t paid")
    how = {"at": "t", "dimensions": {"patient_key": dw.Lookup("dim", on="p")}}
    dw.fact(data, duck.table("fact"), **how)
    assert patients(duck, (1, 4, "B")).rekeyed == 2
    assert counts(dw.fact(data, duck.table("fact"), **how)) == {"unchanged": 3}


def test_a_lookup_that_is_added_or_left_out_reaches_every_stored_row(duck):
    patients(duck, (1, 1, "A"))
    data = frame((1, 1, day(5)), (2, 1, day(9)), names="id patient started")
    dw.fact(data, duck.table("fact"), key="id")
    visits(duck, (3, 1, 9))
    assert star(duck) == {1: "A", 2: "A", 3: "A"}
    result = dw.fact(frame((4, 1, day(2)), names="id patient started"), duck.table("fact"), key="id", missing="keep")
    assert "still looked up" in result.notes[0]
    patients(duck, (1, 7, "B"))
    assert star(duck) == {1: "A", 2: "B", 3: "B", 4: "A"}

    duck.run("UPDATE fact SET patient_key = 77 WHERE id = 1")
    last = frame((4, 1, day(2)), names="id patient started")
    assert not dw.reconcile(last, duck.table("fact")).ok
    assert (dw.reconcile(last, duck.table("fact"), repair=True).repaired, star(duck)[1]) == (1, "A")


def test_a_dimension_that_is_made_again_leaves_no_fact_dangling(duck):
    patients(duck, (1, 1, "A"), (2, 1, "B"))
    visits(duck, (1, 1, 2), (2, 2, 2), (3, None, 2))
    visits(duck, (1, 1, 2), table="dropped")
    duck.run("DROP TABLE dim", "DROP TABLE dropped")
    patients(duck, (1, 1, "A2"), adopt=True)
    assert star(duck) == {1: "A2", 2: "inferred", 3: "not available"}


def test_a_dimension_that_has_only_a_header_takes_inferred_members(duck, write):
    dw.scd(write("p.csv", "id,city\n"), duck.table("dim"), key="id")
    visits(duck, (1, 5, 2))
    assert dw.scd(write("p.csv", "id,city\n5,A\n"), duck.table("dim"), key="id").completed == 1
    assert star(duck) == {1: "A"}


def test_a_dry_run_adds_no_member(duck):
    patients(duck, (1, 1, "A"))
    visits(duck, (1, 1, 5))
    assert visits(duck, (2, 9, 2), (3, None, 2), dry_run=True).lookups["patient_key"].new_members == 1
    assert patients(duck, (1, 3, "B"), dry_run=True).rekeyed == 1
    assert (duck.value("SELECT count(*) FROM dim"), star(duck)) == (1, {1: "A"})


def test_facts_follow_a_feed(duck, write):
    patients(duck, (1, 1, "A"), (2, 1, "B"))

    def event(lsn, op, **row):
        source = {"lsn": lsn, "ts_ms": lsn, "table": "v", "schema": "s"}
        return json.dumps(
            {"op": op, "before": row if op == "d" else None, "after": None if op == "d" else row, "source": source}
        )

    events = [event(1, "c", id=1, p=9), event(2, "u", id=1, p=2), event(3, "c", id=2, p=1), event(4, "d", id=2)]
    how = {"key": "id", "capture": "debezium", "dimensions": {"patient_key": dw.Lookup("dim", on="p")}}
    dw.fact(write("e.jsonl", "\n".join(events)), duck.table("fact"), **how)
    assert (star(duck), duck.value("SELECT count(*) FROM dim")) == ({1: "B"}, 2)


def test_loads_that_overlap_infer_a_member_once(db):
    patients(db, (1, 1, "A"))
    jobs = [lambda n=n: visits(db, (1, 9, 5), (2, 1, 5), table=f"f{n}") for n in range(2)]
    threads = [threading.Thread(target=job) for job in (*jobs, lambda: patients(db, (1, 3, "B"), (2, 1, "X")))]
    for step in ("start", "join"):
        for thread in threads:
            getattr(thread, step)()
    assert [star(db, f"f{n}") for n in range(2)] == [{1: "inferred", 2: "B"}] * 2
    assert db.rows("SELECT count(*), count(DISTINCT dw_key) FROM dim") == [(4, 4)]


def test_a_composite_key_pairs_up_as_it_was_declared(duck):
    duck.run("CREATE TABLE dim (ward BIGINT, site BIGINT, city TEXT)", "INSERT INTO dim VALUES (2, 1, 'old')")
    wards, stay = frame((1, 2, "A"), (2, 1, "B"), names="ward site city"), frame((1, 2, 1), names="id s w")
    dw.scd(wards, duck.table("dim"), key=["site", "ward"], adopt=True)
    dw.fact(stay, duck.table("fact"), key="id", dimensions={"patient_key": dw.Lookup("dim", on=["s", "w"])})
    assert star(duck) == {1: "A"}
    duck.run("DROP TABLE dim")
    with pytest.raises(dw.ConfigError, match=r"fact points to dim by the key \(site, ward\)"):
        dw.scd(wards, duck.table("dim"), key="city")
    dw.scd(wards, duck.table("dim"), key=["ward", "site"], adopt=True)
    assert star(duck) == {1: "A"}


def test_no_column_is_overwritten_or_left_to_dangle(duck):
    patients(duck, (1, 1, "A"))
    dw.fact(frame((1, 700), names="id patient_key"), duck.table("other"), key="id")
    with pytest.raises(dw.ConfigError, match="patient_key has values that no lookup gave"):
        visits(duck, (2, 1, 5), table="other")
    visits(duck, (1, 1, 5))
    duck.run("ALTER TABLE fact DROP COLUMN patient")
    with pytest.raises(dw.ConfigError, match="fact lacks its column patient"):
        patients(duck, (1, 3, "B"))


def test_a_foreign_key_is_never_violated(new_db):
    db = new_db("postgresql")
    patients(db, (1, 1, "A"), (1, 5, "B"))
    visits(db, (1, 1, 9))
    db.run(
        "ALTER TABLE dim ADD UNIQUE (dw_key)", "ALTER TABLE fact ADD FOREIGN KEY (patient_key) REFERENCES dim (dw_key)"
    )
    visits(db, (2, 2, 9), (3, None, 9))
    patients(db, (1, 5, "A"), (2, 1, "C"), full=True)
    assert star(db) == {1: "A", 2: "C", 3: "not available"}


def test_mistakes_are_named(duck, new_db):
    patients(duck, (1, 1, "A"))
    dw.load(frame((1, 1)), duck.table("plain"), key="id")
    data = frame((1, 1, 5), names="id patient n")
    for lookups, more, message in (
        ({"k": dw.Lookup("dimm", on="patient")}, {}, r"no dimension 'dimm'.*Did you mean 'dim'"),
        ({"k": dw.Lookup("plain", on="patient")}, {}, "plain is no dimension"),
        ({"k": dw.Lookup("dim", on="patent")}, {}, "no column 'patent', which on= names. Did you mean"),
        ({"k": dw.Lookup("dim", on=["id", "patient"])}, {}, r"The key of dim is \(id\)"),
        ({"k": dw.Lookup("dim", on={"patient": "city"})}, {}, r"The key of dim is \(id\)"),
        ({"patient": dw.Lookup("dim", on="patient")}, {}, "Give the lookup another name"),
        ({"dw_key": dw.Lookup("dim", on="patient")}, {}, "starts with dw_"),
        ({"k": {"table": "dim", "onn": "patient"}}, {}, "Did you mean 'on'"),
        ({"k": dw.Lookup(new_db("duckdb").table("dim"), on="patient")}, {}, "dw.replicate"),
        ({"k": dw.Lookup("dim", on="patient")}, {"at": "n"}, "at= names 'n', which holds integer values"),
    ):
        with pytest.raises(dw.ConfigError, match=message):
            dw.fact(data, duck.table("fact"), key="id", dimensions=lookups, **more)
    assert "fact" not in duck.dw.tables()
    with pytest.raises(dw.ConfigError, match=r"whose history dw\.fact would destroy"):
        dw.fact(data, duck.table("dim"), key="id", adopt=True)


def test_a_fact_is_not_adopted_by_a_load_that_would_leave_its_keys_stale(duck):
    patients(duck, (1, 5, "A"), (2, 5, "B"))
    visits(duck, (1, 1, 6))
    moved = frame((1, 2, day(6)), names="id patient started")
    for load in (dw.load, dw.scd):
        with pytest.raises(dw.ConfigError, match=r"fact\.patient_key points to dim.*dw\.fact, or drop that column"):
            load(moved, duck.table("fact"), key="id", adopt=True)
    assert (star(duck), duck.value("SELECT patient FROM fact")) == ({1: "A"}, 1)
    duck.run("ALTER TABLE fact DROP COLUMN patient_key")
    assert dw.load(moved, duck.table("fact"), key="id", adopt=True).updated == 1
