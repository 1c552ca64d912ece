"""Watermarks, on every engine."""

from datetime import UTC, date, datetime, timedelta
from decimal import Decimal

import pytest

import dwtools as dw
from tests.support.helpers import counts, frame

pytestmark = pytest.mark.engines


@pytest.fixture
def source(db):
    db.run(f"CREATE TABLE s (id INT, v VARCHAR(9), seen {db.timestamp})")

    class Source:
        def add(self, *rows):
            for id, v, seen in rows:
                stamp = "NULL" if seen is None else f"'{seen if len(str(seen)) > 5 else f'2025-03-01 {seen}:00'}'"
                db.run(f"INSERT INTO s (id, v, seen) VALUES ({id}, '{v}', {stamp})")

        def load(self, key="id", **options):
            return dw.load(db.table("s"), db.table("t"), key=key, cursor="seen", **options)

    return Source()


@pytest.mark.parametrize("kind", ["table", "file"])
def test_the_worked_example(db, write, kind):
    db.run("CREATE TABLE s (cp__invoice_id INT, price INT, x__timestamp DATE)")
    lines = ["cp__invoice_id,price,x__timestamp"]

    def night(*rows):
        lines.extend(f"{id},{price},2016-12-0{day}" for id, price, day in rows)
        db.run(*(f"INSERT INTO s VALUES ({id}, {price}, '2016-12-0{day}')" for id, price, day in rows))
        result = dw.load(db.table("s") if kind == "table" else write("s.csv", "\n".join(lines)), db.table("t"))
        return result.mode, result.read, result.inserted, result.updated, result.watermark

    assert night((100, 1, 1), (101, 109, 1), (102, 1, 2)) == ("full", 3, 3, 0, date(2016, 12, 2))
    assert night((103, 1, 3), (101, 119, 3), (104, 1, 3)) == ("incremental", 4, 2, 1, date(2016, 12, 3))
    assert night((105, 1, 4)) == ("incremental", 4, 1, 0, date(2016, 12, 4))
    assert db.rows("SELECT cp__invoice_id, price FROM t") == [(100, 1), (101, 119), *[(i, 1) for i in range(102, 106)]]
    assert db.value("SELECT watermark FROM dw_watermarks") == "2016-12-04"


@pytest.mark.parametrize("key", ["id", []])
@pytest.mark.thorough
def test_tied_and_undated_rows_load_once(db, source, key):
    assert source.load(key).watermark is None
    source.add((0, "z", "09:00"), (1, "a", "10:00"))
    assert counts(source.load(key)) == {"inserted": 2}
    assert counts(source.load(key)) == {"unchanged": 1}
    source.add((2, "b", "10:00"), (3, "c", None))
    assert counts(source.load(key)) == {"unchanged": 1, "inserted": 2}
    assert counts(source.load(key)) == {"unchanged": 3}
    assert db.rows("SELECT id FROM t") == [(0,), (1,), (2,), (3,)]


@pytest.mark.thorough
def test_lookback_covers_a_slow_commit(source):
    source.add((1, "a", "10:00"))
    source.load()
    source.add((2, "b", "09:50"), (3, "c", "09:00"))
    assert counts(source.load()) == {"unchanged": 1}
    result = source.load(lookback="15 minutes")
    assert (counts(result), result.watermark) == ({"unchanged": 1, "inserted": 1}, datetime(2025, 3, 1, 10))
    assert counts(source.load(full=True)) == {"unchanged": 2, "inserted": 1}


@pytest.mark.thorough
def test_only_a_full_load_deletes(db, source):
    source.add((1, "a", "10:00"), (2, "b", "11:00"), (3, "c", "12:00"))
    source.load()
    db.run("DELETE FROM s WHERE id = 3")
    assert source.load(missing=None).deleted == 0
    assert "Deletes" in db.value("SELECT unchecked FROM dw_loads WHERE load_id = 2")
    result = source.load(full=True)
    assert (result.deleted, result.watermark) == (1, datetime(2025, 3, 1, 11))


@pytest.mark.thorough
def test_an_interval_leaves_the_watermark_and_later_rows_alone(db, source):
    source.add((1, "old", "08:00"), (1, "new", "12:00"), (2, "b", "09:00"))
    source.load()
    db.run("UPDATE s SET v = 'fixed' WHERE id = 2")
    source.add((3, "edge", "10:00"), (4, "late", "13:00"))
    result = source.load(interval=("2025-03-01 08:00", datetime(2025, 3, 1, 10)))
    assert (result.mode, counts(result)) == ("interval", {"updated": 1, "superseded": 1})
    assert source.load(interval=("2025-03-01 13:00", "2025-03-02")).watermark == datetime(2025, 3, 1, 12)
    assert db.rows("SELECT id, v FROM t") == [(1, "new"), (2, "fixed"), (4, "late")]


@pytest.mark.thorough
def test_a_stamp_in_the_future_hides_no_rows(source):
    now = datetime.now(UTC).replace(tzinfo=None, microsecond=0)
    source.add((1, "a", now + timedelta(hours=5)), (2, "typo", datetime(2999, 1, 1)))
    first = source.load()
    assert (first.inserted, first.watermark) == (2, now + timedelta(hours=5))
    assert "ahead in 1 row" in first.notes[0]
    source.add((3, "c", now + timedelta(hours=1)))
    assert source.load().inserted == 1


def test_a_huge_number_hides_no_rows(duck):
    def load(*numbers):
        duck.run(*(f"INSERT INTO s VALUES ({n})" for n in numbers))
        result = dw.load(duck.table("s"), duck.table("t"), key="n", cursor="n")
        return result.mode, result.inserted, result.watermark

    duck.run("CREATE TABLE s (n BIGINT)")
    assert load(5000, 5001, 10**15) == ("full", 3, 5001)
    assert load(5002, 50030) == ("incremental", 2, 5002)
    assert load() == ("incremental", 0, 5002)
    assert load(5004) == ("incremental", 1, 5004)
    assert load(*range(50031, 50039)) == ("incremental", 8, 50038)  # so that leap was real


def test_the_night_brings_what_a_huge_first_number_hides(duck):
    def night():
        tables = {"t": {"from": f"{duck.url.database}:s", "key": "n", "cursor": "n"}}
        run = dw.start_run(dw.read_plan(warehouse=duck.spelled, tables=tables))
        run.load()
        return run.finish()

    duck.run("CREATE TABLE s AS SELECT 999999999 AS n")
    night()
    duck.run("INSERT INTO s VALUES (1), (2)")
    assert (night().tables[0].notes, duck.read("t")) == (["Repaired 2 missing."], [(1,), (2,), (999999999,)])


@pytest.mark.thorough
def test_a_held_row_is_retried_after_the_watermark_has_passed_it(db, source):
    source.add((1, "x", "09:00"), (1, "y", "09:00"), (2, "b", "09:30"), (3, "c", "10:00"))
    assert source.load().held == 2
    again = source.load()
    assert (again.mode, again.ok, counts(again)) == ("incremental", False, {"suspended": 2, "unchanged": 1})
    assert source.load(interval=("2025-03-01 09:15", "2025-03-02")).held == 2
    assert db.value("SELECT count(*) FROM dw_error_events") == 2
    db.run("DELETE FROM s WHERE v = 'x'")
    mended = source.load()
    assert (mended.ok, counts(mended)) == (True, {"inserted": 1, "unchanged": 1})


def test_a_new_column_is_filled_for_old_rows(db, source):
    source.add((1, "a", "09:00"), (2, "b", "10:00"))
    source.load()
    db.run("ALTER TABLE s ADD COLUMN extra INT", "UPDATE s SET extra = id")
    source.load(interval=("2025-03-01 10:00", "2025-03-02"))
    assert source.load().mode == "full"
    assert db.rows("SELECT id, extra FROM t") == [(1, 1), (2, 2)]
    assert source.load().mode == "incremental"


@pytest.mark.parametrize("wipe", ["DROP TABLE t", "DELETE FROM t"])
@pytest.mark.thorough
def test_an_emptied_target_is_loaded_in_full(db, source, wipe):
    source.add((1, "a", "09:00"), (2, "b", "10:00"))
    source.load()
    db.run(wipe)
    assert counts(source.load()) == {"inserted": 2}


def test_a_new_cursor_starts_again(db, source):
    source.add((5, "a", "09:00"), (6, "b", "10:00"))
    source.load()
    by_id = {"key": "id", "cursor": "id", "lookback": 1}
    assert dw.load(db.table("s"), db.table("t"), **by_id).mode == "full"
    source.add((4, "c", None), (7, "d", None))
    result = dw.load(db.table("s"), db.table("t"), **by_id)
    assert (counts(result), result.watermark) == ({"unchanged": 2, "inserted": 1}, 7)


def test_many_keys_are_looked_up(db):
    rows = [(i % 40, None if i < 40 else f"k{i // 40}", 0, 1) for i in range(12_000)]
    how = {"key": ["a", "b"], "cursor": "n"}
    dw.load(frame(*rows, names="a b v n"), db.table("t"), **how)
    result = dw.load(frame(*((a, b, 1, 2) for a, b, _, _ in rows[::11]), names="a b v n"), db.table("t"), **how)
    assert counts(result) == {"updated": len(rows[::11])}
    assert db.rows("SELECT count(*), sum(v) FROM t") == [(len(rows), len(rows[::11]))]


@pytest.mark.parametrize(
    ("engine", "type"),
    [("sqlite", "TEXT"), ("sqlite", "DATETIME"), ("postgresql", "TEXT"), ("postgresql", "TIMESTAMPTZ")],
)
@pytest.mark.thorough
def test_stamps_with_offsets_are_compared_as_instants(new_db, duck, engine, type):
    db = new_db(engine)
    db.run(f"CREATE TABLE s (id INT PRIMARY KEY, seen {type})", "INSERT INTO s VALUES (1, '2025-03-01 12:00:00+02:00')")
    dw.load(db.table("s"), duck.table("t"), cursor="seen")
    db.run("INSERT INTO s VALUES (2, '2025-03-01 11:00:00+00:00'), (3, '2025-02-28T23:30:00-12:00')")
    result = dw.load(db.table("s"), duck.table("t"), cursor="seen", lookback="1 minute")
    assert (result.mode, result.inserted) == ("incremental", 2)
    assert result.watermark.replace(tzinfo=None) == datetime(2025, 3, 1, 11, 30)


def test_a_late_row_in_a_file_is_not_lost_and_an_old_one_does_not_overwrite(duck, write):
    how = {"key": "id", "cursor": "n"}
    dw.load(write("1.csv", "id,v,n\n1,new,9.5\n"), duck.table("t"), **how)
    result = dw.load(write("2.csv", "id,v,n\n1,old,3\n2,late,4\n"), duck.table("t"), **how)
    assert (counts(result), result.watermark) == ({"inserted": 1}, Decimal("9.5"))
    assert duck.rows("SELECT id, v FROM t") == [(1, "new"), (2, "late")]


def test_a_zero_date_loads_as_null_with_an_event(new_db, duck):
    db = new_db("mariadb")
    db.run(
        "CREATE TABLE s (id INT PRIMARY KEY, seen DATETIME)",
        "INSERT INTO s VALUES (1, '2025-01-01'), (2, '2025-01-02')",
    )
    dw.load(db.table("s"), duck.table("t"), cursor="seen")
    db.run("INSERT INTO s VALUES (3, '0000-00-00')")
    result = dw.load(db.table("s"), duck.table("t"), cursor="seen")
    assert (result.ok, result.inserted) == (True, 1)
    dw.load(db.table("s"), duck.table("t"), cursor="seen")
    assert duck.value("SELECT seen FROM t WHERE id = 3") is None
    assert duck.rows("SELECT kind, row_key FROM dw_error_events") == [("zero date", '{"id":3}')]


def test_lookback_does_not_let_an_old_file_overwrite_but_a_mistyped_year_is_corrected(duck, write):
    how = {"key": "id", "cursor": "seen", "lookback": "1 day"}
    dw.load(write("1.csv", "id,v,seen\n1,new,2024-01-02 10:00:00\n2,typo,2924-01-02 10:00:00"), duck.table("t"), **how)
    dw.load(write("2.csv", "id,v,seen\n1,old,2024-01-02 09:00:00\n2,right,2024-01-02 10:00:00"), duck.table("t"), **how)
    assert duck.rows("SELECT id, v FROM t") == [(1, "new"), (2, "right")]


def test_a_target_that_lost_rows_is_compared_in_full(db, source):
    source.add((1, "a", "09:00"), (2, "b", "10:00"))
    source.load()
    db.run("DELETE FROM t WHERE id = 1")
    assert counts(source.load()) == {"inserted": 1, "unchanged": 1}


def test_a_source_column_of_a_new_type_is_compared_in_full(duck):
    duck.run("CREATE TABLE s AS SELECT range AS id, 100 AS cents FROM range(2)")
    dw.load(duck.table("s"), duck.table("t"), key="id", cursor="id")
    duck.run("ALTER TABLE s ALTER cents TYPE DECIMAL(9,2) USING cents * 0.01")
    assert dw.load(duck.table("s"), duck.table("t"), key="id", cursor="id").updated == 2
