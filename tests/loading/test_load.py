"""The behaviour of a load, on every engine. Where the source is a table, it is in that engine too."""

import dataclasses
import json
from datetime import date
from decimal import Decimal

import pandas as pd
import pyarrow as pa
import pytest

import dwtools as dw
from tests.support.databases import not_on_trino
from tests.support.helpers import counts, frame

pytestmark = pytest.mark.engines


def test_a_table_is_mirrored_and_only_differences_are_written(db):
    db.run("CREATE TABLE s (id INT PRIMARY KEY, v VARCHAR(9))", "INSERT INTO s VALUES (1, 'a'), (2, 'b'), (3, NULL)")
    first = dw.load(db.table("s"), db.table("t"))
    assert (first.mode, first.ok, counts(first)) == ("full", True, {"inserted": 3})
    assert counts(dw.load(db.table("s"), db.table("t"))) == {"unchanged": 3}

    db.run("UPDATE s SET v = '' WHERE id = 3", "DELETE FROM s WHERE id = 2", "INSERT INTO s VALUES (4, 'd')")
    third = dw.load(db.table("s"), db.table("t"))
    assert counts(third) == {"inserted": 1, "updated": 1, "deleted": 1, "unchanged": 1}
    assert db.rows("SELECT id, v, dw_audit_key FROM t") == [(1, "a", 1), (3, "", 3), (4, "d", 3)]
    assert db.rows("SELECT load_id, load_mode, status, rows_read, target_rows FROM dw_loads") == [
        (1, "initial", "loaded", 3, 3),
        (2, "full", "loaded", 3, 3),
        (3, "full", "loaded", 3, 3),
    ]


def test_a_query_is_a_source(db):
    db.run("CREATE TABLE s (id INT, v VARCHAR(9))", "INSERT INTO s VALUES (1, '5%:a'), (2, 'b'), (3, '5%:c')")
    query = db.query("SELECT id, v, NULL AS n FROM s WHERE v LIKE '5%:_' ORDER BY id DESC; -- the :odd ones")
    assert query.count() == 2
    assert query.to_arrow().to_pylist() == [{"id": 3, "v": "5%:c", "n": None}, {"id": 1, "v": "5%:a", "n": None}]
    assert counts(dw.load(query, db.table("t"), key="ID")) == {"inserted": 2}
    db.run("DELETE FROM s WHERE id = 1")
    with pytest.raises(dw.HaltError, match='missing="delete"'):
        dw.load(query, db.table("t"), key="id")


def test_reading_a_query_never_writes(db):
    db.run("CREATE TABLE s (id INT)", "INSERT INTO s VALUES (1)")
    with pytest.raises(dw.Error):
        db.query("DELETE FROM s").to_arrow()
    assert db.rows("SELECT id FROM s") == [(1,)]


def test_without_a_key_identical_rows_pair_off(db):
    t = db.table("t")
    assert counts(dw.load(frame((1, "a"), (1, "a"), (1, "a"), (None, None)), t)) == {"inserted": 4}
    result = dw.load(frame((None, None), (1, "a"), (2, "b"), (1, "a"), (2, "b")), t, missing="delete")
    assert counts(result) == {"inserted": 2, "deleted": 1, "unchanged": 3}
    assert db.rows("SELECT id, v, dw_audit_key FROM t") == [(None, None, 1), *[(1, "a", 1)] * 2, *[(2, "b", 2)] * 2]


def test_a_null_key_part_matches_a_null_key_part(db):
    t, how = db.table("t"), {"key": ["ward", "bed"], "missing": "delete", "max_delete": 1}
    dw.load(frame(("W1", None, 3), (None, None, 1), (None, 2, 1), ("W1", 2, 1), names="ward bed qty"), t, **how)
    result = dw.load(frame(("W1", None, 4), (None, None, 2), ("W1", 2, 1), names="ward bed qty"), t, **how)
    assert counts(result) == {"updated": 2, "deleted": 1, "unchanged": 1}
    assert db.rows("SELECT ward, bed, qty FROM t") == [(None, None, 2), ("W1", None, 4), ("W1", 2, 1)]


def test_keys_differ_by_case_spaces_and_boundaries(db):
    keys = [
        ("a", "1"),
        ("A", "1"),
        ("a ", "1"),
        ("á", "1"),
        ("", "1"),
        ("7", "42"),
        ("74", "2"),
        ("n-e", "7"),
        ("n", "e-7"),
    ]
    t = db.table("t")
    dw.load(frame(*((*key, 0) for key in keys), names="a b v"), t, key=["a", "b"])
    result = dw.load(frame(("a", "1", 5), ("74", "2", 5), names="a b v"), t, key=["a", "b"], missing="keep")
    assert counts(result) == {"updated": 2}
    assert db.rows("SELECT a, b FROM t WHERE v = 5") == [("74", "2"), ("a", "1")]
    assert db.value("SELECT count(*) FROM t") == len(keys)


def test_copies_of_a_key_collapse_or_are_suspended(db):
    t = db.table("t")
    night1 = dw.load(frame((1, "a"), (1, "a"), (5, "x"), (5, "y"), (6, "z")), t, key="id", missing="delete")
    assert (night1.ok, counts(night1)) == (False, {"inserted": 2, "superseded": 1, "suspended": 2})
    assert [row["row_key"] for row in night1.suspense.to_arrow().to_pylist()] == ['{"id":5}'] * 2
    night2 = dw.load(frame((1, "a"), (6, "z")), t, key="id", missing="delete")
    assert (night2.ok, counts(night2)) == (True, {"unchanged": 2})
    assert db.rows("SELECT load_id, released_by FROM dw_suspended") == [(1, 2), (1, 2)]


def test_one_repeated_key_is_found_among_many(duck):
    rows = duck.query("SELECT range AS id, 0 AS v FROM range(-5, 70000) UNION ALL SELECT 69999, 1")
    duck.run("CREATE TABLE unused (id INT)")
    assert counts(dw.load(rows, duck.table("t"), key="id")) == {"inserted": 70_004, "suspended": 2}


def test_a_suspended_row_is_not_mistaken_for_a_deleted_one(db, write):
    t, how = db.table("t"), {"key": "id", "missing": "delete"}
    dw.load(write("a.csv", "id,n\n1,10\n2,20\n3,30\n4,40\n"), t, **how)
    result = dw.load(write("a.csv", "id,n\n1,11\n2,oops\n3,30\n"), t, **how)
    assert counts(result) == {"updated": 1, "unchanged": 1, "suspended": 1, "deleted": 1}
    assert db.rows("SELECT id, n FROM t") == [(1, 11), (2, 20), (3, 30)]
    ((line, reason, values),) = db.rows("SELECT line, reason, row_values FROM dw_suspended")
    assert (line, json.loads(values)) == (3, {"id": "2", "n": "oops"})
    assert "types=" in reason
    assert db.rows("SELECT kind, line, row_key FROM dw_error_events") == [("suspended", 3, '{"id":2}')]


@pytest.mark.parametrize("bad", ["2x,20", "2,20,extra"])
def test_nothing_is_deleted_while_a_key_cannot_be_read(duck, write, bad):
    t = duck.table("t")
    dw.load(write("a.csv", "id,n\n1,10\n2,20\n3,30\n"), t, key="id")
    result = dw.load(write("a.csv", f"id,n\n1,10\n{bad}\n"), t, key="id", missing="delete")
    assert counts(result) == {"unchanged": 1, "suspended": 1}
    assert "could not be read" in result.notes[0]
    assert duck.value("SELECT count(*) FROM t") == 3


@pytest.mark.thorough
def test_a_held_row_outlives_the_file_that_brought_it(db, write):
    t, how = db.table("t"), {"key": "id", "missing": "keep"}
    dw.load(write("mon.csv", "id,n\n1,10\n"), t, **how)
    dw.load(write("tue.csv", "id,n\n2,two\n3,three\n4,4,4\n"), t, **how)
    wednesday = dw.load(write("wed.csv", "id,n\n3,3\n"), t, **how)
    assert (wednesday.ok, wednesday.held, counts(wednesday)) == (False, 2, {"inserted": 1})
    assert [row.place for row in wednesday.first_held] == ["id = 2, tue.csv line 2", "tue.csv line 4"]
    assert db.value("SELECT count(*) FROM dw_suspended") == 3

    thursday = dw.load(write("thu.csv", "id,n\n4,4\n"), t, types={"n": "text"}, **how)
    assert (thursday.ok, counts(thursday)) == (True, {"inserted": 2})
    assert db.rows("SELECT id, n FROM t") == [(1, "10"), (2, "two"), (3, "3"), (4, "4")]


@pytest.mark.thorough
def test_absent_rows_of_a_file_need_an_answer(db):
    t = db.table("t")
    dw.load(frame((1, "a"), (2, "b")), t, key="id")
    assert counts(dw.load(frame((1, "a"), (2, "b"), (3, "c")), t, key="id")) == {"inserted": 1, "unchanged": 2}
    with pytest.raises(dw.HaltError, match=r'lacks 1 of its 3 rows.*missing="delete".*missing="keep"'):
        dw.load(frame((1, "z", 1), (2, "b", 1), names="id v new"), t, key="id")
    assert db.read("t") == [(1, "a"), (2, "b"), (3, "c")]
    assert db.rows("SELECT load_id, kind FROM dw_error_events") == [(3, "halted")]
    assert counts(dw.load(frame((1, "z")), t, key="id", missing="keep")) == {"updated": 1}
    assert counts(dw.load(frame((1, "z"), (3, "c")), t, key="id", missing="delete")) == {"unchanged": 2, "deleted": 1}


@pytest.mark.parametrize(
    ("before", "after", "max_delete", "halts"),
    [
        (3, 0, 0.5, True),
        (3, 0, 0.99, True),
        (3, 0, 1.0, False),
        (19, 1, 0.5, False),
        (20, 10, 0.5, False),
        (20, 9, 0.5, True),
        (20, 9, 0.6, False),
        (5, 4, 0, True),
    ],
)
def test_the_guard(duck, before, after, max_delete, halts):
    duck.run(f"CREATE TABLE s AS SELECT range AS id FROM range({before})")
    dw.load(duck.table("s"), duck.table("t"), key="id")
    duck.run(f"DELETE FROM s WHERE id >= {after}")
    if halts:
        with pytest.raises(dw.HaltError, match=r"max_delete=1\.0"):
            dw.load(duck.table("s"), duck.table("t"), key="id", max_delete=max_delete)
    else:
        dw.load(duck.table("s"), duck.table("t"), key="id", max_delete=max_delete)
    assert duck.table("t").count() == (before if halts else after)


@pytest.mark.closes_files
def test_a_dry_run_writes_nothing(db):
    t = db.table("t")
    assert counts(dw.load(frame((1, "a")), t, key="id", dry_run=True)) == {"inserted": 1}
    assert not db.dw.address.path.exists() if db.dw.address.path else db.dw.tables() == []
    dw.load(frame((1, "a"), (2, "b")), t, key="id")
    result = dw.load(
        frame((1.5, "z", 1), (2, "b", None), names="id v new"), t, key="v", adopt=True, missing="delete", dry_run=True
    )
    assert counts(result) == {"inserted": 1, "unchanged": 1, "deleted": 1}
    assert [(c.column, c.change) for c in result.schema_changes] == [("id", "widened"), ("new", "added")]
    assert db.read("t") == [(1, "a"), (2, "b")]
    assert db.value("SELECT count(*) FROM dw_loads") == 1


def test_a_failure_while_writing_leaves_the_table_as_it_was(db):
    not_on_trino(db, "Iceberg has no UNIQUE; test_trino.py fails a commit in other ways")
    dw.load(frame((1, 1), (2, 2), (3, 3)), db.table("t"), key="id")
    db.run("CREATE UNIQUE INDEX once ON dw_audit (table_name)")  # which is written after the table's rows
    with pytest.raises(dw.EngineError):
        dw.load(frame((1, 9), (2, 2), (4, 100)), db.table("t"), key="id", missing="delete")
    assert db.read("t") == [(1, 1), (2, 2), (3, 3)]
    assert db.rows("SELECT load_id, status FROM dw_loads") == [(1, "loaded"), (2, "failed")]
    assert db.value("SELECT load_id FROM dw_watermarks") == 1


class TestOwnership:
    def test_rows_that_dwtools_did_not_load_must_be_adopted(self, db):
        db.run(
            "CREATE TABLE t (id INT, v VARCHAR(9), own INT)",
            "INSERT INTO t VALUES (1, 'a', 7), (2, 'b', 7), (2, 'b', 7), (3, 'c', 7), (4, 'd', 7)",
        )
        rows = frame((1, "a"), (2, "b"), (3, "C"))
        with pytest.raises(dw.ConfigError, match=r"did not load.*adopt=True"):
            dw.load(rows, db.table("t"), key="id", missing="delete")
        result = dw.load(rows, db.table("t"), key="id", missing="delete", adopt=True)
        assert counts(result) == {"unchanged": 1, "updated": 2, "deleted": 2}
        assert db.rows("SELECT id, v, own, dw_audit_key FROM t") == [(1, "a", 7, 2), (2, "b", None, 2), (3, "C", 7, 2)]
        assert counts(dw.load(rows, db.table("t"), key="id")) == {"unchanged": 3}

    def test_a_table_is_adopted_without_a_key(self, db):
        db.run(
            "CREATE TABLE t (id INT, v VARCHAR(9), own INT)",
            "INSERT INTO t VALUES (1, 'a', 7), (1, 'a', 7), (2, 'b', 8)",
        )
        result = dw.load(frame((1, "a"), (2, "b"), (3, "c")), db.table("t"), missing="delete", adopt=True)
        assert counts(result) == {"unchanged": 2, "inserted": 1, "deleted": 1}
        assert db.read("t") == [(1, "a", 7), (2, "b", 8), (3, "c", None)]

    def test_an_adopted_column_that_ignores_case_is_still_matched_exactly(self, db):
        collation = {"duckdb": "COLLATE NOCASE", "sqlite": "COLLATE NOCASE"}.get(db.engine, "")
        db.run(
            f"CREATE TABLE t (id VARCHAR(9) {collation}, v INT)", "INSERT INTO t VALUES ('a', 1), ('A', 1), ('b', 1)"
        )
        result = dw.load(frame(("a", 2), ("A", 1), ("B", 1)), db.table("t"), key="id", adopt=True, missing="delete")
        assert counts(result) == {"updated": 1, "unchanged": 1, "inserted": 1, "deleted": 1}
        assert db.read("t") == [("A", 1), ("B", 1), ("a", 2)]

    def test_another_source_or_key_is_refused(self, duck, new_db, write):
        other = new_db("duckdb")
        for database in (duck, other):
            database.run("CREATE TABLE a AS SELECT 1 AS id, 2 AS v", "CREATE TABLE b AS FROM a")
        t = duck.table("t")
        dw.load(duck.table("a"), t, key="id")
        for source, key in [
            (duck.table("b"), "id"),
            (other.table("a"), "id"),
            (duck.query("SELECT * FROM a WHERE v > 0"), "id"),
            (write("a.csv", "id,v\n1,2\n"), "id"),
            (duck.table("a"), "v"),
        ]:
            with pytest.raises(dw.ConfigError, match="adopt=True"):
                dw.load(source, t, key=key)
        assert counts(dw.load(duck.table("main.A"), duck.table("T"), key="ID")) == {"unchanged": 1}

    def test_a_project_can_be_moved(self, tmp_path):
        (tmp_path / "old").mkdir()
        dw.load(frame((1, "a")), dw.connect("old/ehr.sqlite").table("s"), key="id")
        dw.load(dw.connect("old/ehr.sqlite").table("s"), dw.connect("old/wh.duckdb").table("t"), key="id")
        (tmp_path / "old").rename(tmp_path / "new")
        result = dw.load(dw.connect("new/ehr.sqlite").table("s"), dw.connect("new/wh.duckdb").table("t"), key="id")
        assert counts(result) == {"unchanged": 1}

    def test_views_the_ledger_and_the_source_itself_are_not_targets(self, db):
        db.run("CREATE TABLE s (id INT)", "CREATE VIEW v AS SELECT id FROM s")
        for name, message in [("v", "is a view"), ("dw_loads", "part of the ledger"), ("s", "from itself")]:
            with pytest.raises(dw.ConfigError, match=message):
                dw.load(db.table("s"), db.table(name), adopt=True)


class TestSchema:
    def test_columns_are_added_widened_and_kept(self, db, write):
        t = db.table("t")
        dw.load(write("a.csv", "id,n,m,day,gone\n1,5,1.5,2024-01-01,x\n2,6,2.5,2024-01-02,y\n"), t, key="id")
        path = write("a.csv", "ID,N,m,day,new\n1,5,1.5,2024-01-01,\n2,6.25,2.125,2024-01-02 10:00:00,b\n")
        result = dw.load(path, t, key="id")
        assert counts(result) == {"unchanged": 1, "updated": 1}
        assert [(c.column, c.change, c.after) for c in result.schema_changes] == [
            ("n", "widened", "decimal(21,2)"),
            ("m", "widened", "decimal(20,3)"),
            ("day", "widened", "timestamp"),
            ("new", "added", "text"),
            ("gone", "vanished", None),
        ]
        assert db.read("t") == [
            (1, 5, Decimal("1.5"), pd.Timestamp("2024-01-01"), "x", None),
            (2, Decimal("6.25"), Decimal("2.125"), pd.Timestamp("2024-01-02 10:00"), "y", "b"),
        ]
        again = dw.load(path, t, key="id")
        assert (counts(again), again.schema_changes) == ({"unchanged": 2}, ())

    def test_a_key_widens(self, db):
        t = db.table("t")
        dw.load(frame((date(2024, 1, 1), Decimal("1.5"), 1), names="a b v"), t, key=["a", "b"])
        later = frame((pd.Timestamp("2024-01-01"), Decimal("1.500"), 2), names="a b v")
        assert counts(dw.load(later, t, key=["a", "b"])) == {"updated": 1}
        assert db.table("t").count() == 1

    def test_a_key_becomes_text_when_declared(self, db, write):
        t = db.table("t")
        dw.load(write("a.csv", "id,v\n1,a\n"), t, key="id")
        path = write("a.csv", "id,v\n1,b\n007,c\n")
        assert counts(dw.load(path, t, key="id")) == {"updated": 1, "suspended": 1}
        assert counts(dw.load(path, t, key="id", types={"id": "text"})) == {"unchanged": 1, "inserted": 1}
        assert db.read("t") == [("007", "c"), ("1", "b")]

    def test_a_narrower_source_destroys_nothing(self, db):
        t = db.table("t")
        dw.load(frame((1, Decimal("1.2345")), (2, Decimal("2.0000"))), t, key="id")
        result = dw.load(frame((2, Decimal("2.5"))), t, key="id", missing="keep")
        assert [(c.column, c.change) for c in result.schema_changes] == [("v", "kept")]
        assert db.read("t") == [(1, Decimal("1.2345")), (2, Decimal("2.5"))]

    def test_a_column_without_values_takes_the_type_of_its_first(self, db, write):
        t = db.table("t")
        dw.load(write("a.csv", "id,died\n"), t, key="id")
        dw.load(write("a.csv", "id,died\n1,\n"), t, key="id")
        dw.load(write("a.csv", "id,died\n1,\n2,2024-03-01\n"), t, key="id")
        assert db.read("t") == [(1, None), (2, date(2024, 3, 1))]

    def test_the_narrow_columns_of_a_made_table_widen_when_needed(self, db):
        seconds = {"mariadb": "DATETIME", "sqlite": "TIMESTAMP"}.get(db.engine, "TIMESTAMP(0)")
        m = "NUMERIC(5,3)" if db.engine == "trino" else "NUMERIC(5,2)"  # Iceberg cannot alter a scale
        db.run(f"CREATE TABLE t (id SMALLINT, s VARCHAR(3), c CHAR(3), m {m}, seen {seconds}, need INT NOT NULL)")
        row = (2**40, "longer", "a ", Decimal("12345678901234567.891"), pd.Timestamp("2024-01-01 10:00:00.000001"), 1)
        result = dw.load(frame(row, (2, *row[1:-1], None), names="id s c m seen need"), db.table("t"), key="id")
        assert counts(result) == {"inserted": 1, "suspended": 1}
        assert db.read("t") == [row]

    def test_a_new_column_is_filled_in_a_table_without_a_key(self, db):
        t = db.table("t")
        dw.load(frame((1, "a"), (1, "a"), (2, "b")), t)
        result = dw.load(frame((1, "a", 7), (1, "a", 8), (2, "b", None), names="id v new"), t)
        assert counts(result) == {"updated": 2, "unchanged": 1}
        assert db.read("t") == [(1, "a", 7), (1, "a", 8), (2, "b", None)]


ODD_NAMES = [
    "order",
    "Unit Price",
    "tax (%)",
    "a:b",
    "cost $",
    "cost #",
    'q"uote',
    "pivot",
    "rowid",
    "%s",
    "`t`",
    "a.b",
    "v0",
]


def test_odd_names_work_as_keys_and_attributes(db):
    # The test cluster's file metastore cannot list a name with a quote or a percent sign.
    t = db.table("odd; table" if db.engine == "trino" else "odd; 'table' %", schema="")
    for value in (1, 2):
        rows = pa.table({name: [value if i > 3 else 0] for i, name in enumerate(ODD_NAMES)})
        result = dw.load(rows, t, key=ODD_NAMES[:4], cursor="%s")
    assert counts(result) == {"updated": 1}
    names = [name.lower() if db.engine == "trino" else name for name in ODD_NAMES]
    assert t.to_arrow().select(names) == rows.rename_columns(names)
    assert counts(dw.load(t, db.table("copy"))) == {"inserted": 1}


@pytest.mark.parametrize("engine", ["duckdb", "postgresql"])
def test_a_schema_is_made_for_the_target(new_db, engine):
    db = new_db(engine)
    dw.load(frame((1, "a")), db.table("mart.t"), key="id")
    dw.load(frame((2, "b")), db.table("t"), key="id")
    assert counts(dw.load(frame((1, "b")), db.table("MART.T"), key="id")) == {"updated": 1}
    assert db.rows("SELECT id, v FROM mart.t") == [(1, "b")]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"key": "idd"}, "no column 'idd'.*Did you mean 'id'"),
        ({"curser": "v"}, "no option 'curser'. Did you mean 'cursor'"),
        ({"cursor": "v"}, "not dates, timestamps or numbers"),
        ({"missing": "drop"}, "'delete' or 'keep'"),
        ({"max_delete": 50}, "max_delete="),
        ({"types": {"v": "texte"}}, "Did you mean 'text'"),
        ({"types": {"w": "text"}}, "no column 'w'"),
        ({"interval": (1, 2)}, "has no cursor"),
        ({"cursor": "id", "interval": (2, 1)}, "start should come before"),
        ({"cursor": "id", "interval": ("2024-01-01", "2024-02-01")}, "holds numbers"),
        ({"cursor": "id", "lookback": "soon"}, "duration"),
        ({"delimiter": ";"}, "is not one"),
    ],
)
def test_wrong_options_are_refused_before_any_write(duck, options, message):
    with pytest.raises(dw.ConfigError, match=message):
        dw.load(frame((1, "a")), duck.table("t"), **options)
    assert not duck.dw.address.path.exists() or "t" not in duck.dw.tables()


@pytest.mark.closes_files
def test_a_result_is_frozen_plain_and_shown_as_text(duck, tmp_path):
    result = dw.load(frame(("<b>", "secret-1"), ("<b>", "secret-2")), duck.table("<i>"), key="id")
    duck.dw.address.path.unlink()
    with pytest.raises(dataclasses.FrozenInstanceError):
        result.read = 0
    assert repr(result) == "<<i>: full load, 2 read, 2 suspended>"
    assert json.loads(json.dumps(result.to_dict()))["suspended"] == 2
    assert result.suspense.count() == 2
    for html in (result._repr_html_(), result.to_html(tmp_path / "r.html").read_text()):
        assert "id = &lt;b&gt;" in html
        assert "<i>" not in html
        assert "secret" not in html


class TestHeldRowsOfEarlierFiles:
    @pytest.fixture
    def load(self, duck, write):
        def load(text, name="daily.csv", **options):
            return dw.load(write(name, text), duck.table("t"), **{"key": "id", "missing": "keep"} | options)

        return load

    def test_keep_their_own_date_order_and_decimal_mark(self, duck, load):
        load("id;amt;d;n\n1;2,50;13/01/2024;1")
        load("id;amt;d;n\n2;1.234;01/02/2024;x")
        assert load("id,amt,d,n\n3,4.50,01/13/2024,1", decimal=".", date_order="mdy", types={"n": "text"}).ok
        assert duck.read("t")[1] == (2, 1234, date(2024, 2, 1), "x")

    def test_keep_their_own_columns(self, duck, load):
        load("id,price,note\n1,5,x")
        load("id,price,note\n2,free,important")
        assert (load("id,note\n3,z").held, load("id,price\n3,4", types={"price": "text"}).held) == (1, 1)
        assert load("id,price,note\n4,1,y", gone=["price", "note"]).ok
        assert duck.read("t")[1] == (2, "free", "important")

    def test_are_released_by_no_later_file_but_by_being_dropped(self, duck, load):
        load("id,v\n1,a\n2,b\nx,3,c")
        assert load("id,v\n4,d\n5,e").held == 1
        assert load("id,v\n1,a\n2,b\nx,3,c").held == 1
        assert load("id,v\n1,a\n2,b\n3,c").held == 1
        dw.drop_held(duck.table("t"), "daily.csv", 4)
        assert load("id,v\n1,a\n2,b\n3,c").ok

    def test_are_not_released_by_a_file_that_shares_a_row(self, load):
        how = {"key": [], "types": {"x": "integer"}, "repeats": "same"}
        load("id,x\n1,1\n2,bad\n3,bad", **how)
        assert load("id,x\n1,1\n7,7\n8,8", **how).held == 2

    def test_are_retried_after_a_column_is_added_but_never_empty_one(self, duck, load):
        load("id,n\n1,1")
        load("id,n\n2,two")
        load("id,n,note\n3,3,kept")
        load("id,n\n3,three")
        assert load("id,n,note\n4,4,x", types={"n": "text"}).held == 1
        assert duck.read("t")[1:3] == [(2, "two", None), (3, "3", "kept")]

    def test_give_way_to_a_correction_whose_key_has_widened(self, duck):
        for rows in ([(date(2024, 1, 1), 1)], [(date(2024, 1, 2), "bad")], [(pd.Timestamp("2024-01-02"), 7)]):
            result = dw.load(frame(*rows), duck.table("t"), key="id", missing="keep")
        assert (result.ok, result.inserted) == (True, 1)

    def test_without_a_key_load_once_when_sent_again(self, duck, load):
        load("n\n1", key=[])
        load("n\nfree", key=[])
        assert load("n\nfree", "again.csv", key=[], types={"n": "text"}).ok
        assert duck.read("t") == [("1",), ("free",)]


@pytest.mark.thorough
class TestRepeatsWithoutAKey:
    @pytest.fixture
    def load(self, duck, write):
        def load(name, items, **options):
            text = "".join(f"{item},{'x' if item == '?' else 1}\n" for item in items)
            how = {"missing": "keep", "types": {"n": "integer"}} | options
            result = dw.load(write(f"{name}.csv", f"item,n\n{text}"), duck.table("t"), **how)
            return "".join(item for item, _ in duck.read("t")) + "?" * result.held

        return load

    @pytest.mark.parametrize("second", ["ac", "a", "abc"])
    def test_are_not_guessed_at(self, duck, load, second):
        load("monday", "ab", missing=None)
        with pytest.raises(dw.HaltError, match=r'just like stored ones.*repeats="same".*repeats="new"'):
            load("tuesday", second)
        assert load("tuesday", second, repeats="same") == "".join(sorted({*"ab", *second}))

    def test_need_no_answer_if_a_file_has_grown_or_comes_again(self, load):
        assert [load("log", "ab"), load("log", "aba"), load("copy", "baa")] == ["ab", "aab", "aab"]
        assert [load("other", "c"), load("log", "ab")] == ["aabc", "aabc"]

    def test_load_once_for_each_file_if_they_are_new(self, duck, load):
        days = [("monday", "ab"), ("tuesday", "ac"), ("tuesday", "ac"), ("monday", "ab"), ("wednesday", "ac")]
        assert [load(*day, repeats="new") for day in days] == ["ab", "aabc", "aabc", "aabc", "aaabcc"]
        assert dw.reconcile("wednesday.csv", duck.table("t"), repair=True).found.differing == 0

    def test_are_new_in_a_file_that_only_seems_corrected(self, load):
        days = [("monday", "az"), ("tuesday", "ab?"), ("tuesday", "abc")]
        assert [load(*day, repeats="new") for day in days] == ["az", "aabz?", "aaabbcz?"]

    def test_in_a_drop_folder_are_verified_file_by_file(self, duck, write):
        write("in/1.csv", "item\na\nb\n")
        write("in/2.csv", "item\na\n")
        tables = {"t": {"from": "in/", "missing": "keep", "repeats": "new"}}
        for _ in range(2):
            assert dw.read_plan(warehouse=duck.spelled, tables=tables).tables[0].load().ok
        assert duck.read("t") == [("a",), ("a",), ("b",)]

    def test_mean_nothing_with_a_key(self, load):
        with pytest.raises(dw.ConfigError, match="repeats= is for"):
            load("monday", "a", key="item", repeats="new")


@pytest.mark.parametrize("missing", ["keep", "delete"])
def test_rows_without_a_key_are_not_joined_across_other_columns(duck, missing):
    dw.load(frame(("a", "x"), names="user ip"), duck.table("t"))
    dw.load(
        frame(("a", "p"), names="user device" if missing == "keep" else "who device"), duck.table("t"), missing=missing
    )
    assert duck.rows("SELECT ip, device FROM t") == [(None, "p"), ("x", None)][: 2 if missing == "keep" else 1]


def test_another_search_path_is_another_source(new_db, duck):
    db = new_db("postgresql")
    db.run(*(f"CREATE SCHEMA {name} CREATE TABLE s (id INT)" for name in "ab"), "INSERT INTO a.s VALUES (1)")
    a, b = (dw.connect(db.url.update_query_dict({"options": f"-csearch_path={name}"})) for name in "ab")
    dw.load(a.table("s"), duck.table("t"))
    dw.load(a.query("SELECT 'x y' AS v"), duck.table("u"))
    assert dw.load(a.query("SELECT\n  'x y' AS v"), duck.table("u")).unchanged == 1
    for source, name in ((b.table("s"), "t"), (a.query("SELECT 'x  y' AS v"), "u")):
        with pytest.raises(dw.ConfigError, match="adopt=True"):
            dw.load(source, duck.table(name))


@pytest.mark.thorough
def test_a_widened_mariadb_column_keeps_its_default_and_takes_any_character(new_db):
    db = new_db("mariadb")
    db.run("CREATE TABLE t (id INT, v VARCHAR(3) NOT NULL DEFAULT 'x' COMMENT '5%, hi')")
    assert dw.load(frame((1, "急")), db.table("t"), key="id").ok
    db.run("INSERT INTO t (id) VALUES (2)")
    assert db.read("t") == [(1, "急"), (2, "x")]
    assert "COMMENT '5%, hi'" in db.run("SHOW CREATE TABLE t")[0][1]


def test_a_copy_is_found_among_many_rows_with_a_key_of_two_integers(duck):
    rows = [(n // 3, n % 3, n) for n in range(70_000)]
    data = frame(*rows, (5, 1, -1), (6, None, 0), names="a b v")
    assert counts(dw.load(data.slice(0, 70_001), duck.table("t"), key=["a", "b"])) == {
        "inserted": 69_999,
        "suspended": 2,
    }
    assert counts(dw.load(data.slice(17), duck.table("u"), key=["a", "b"])) == {"inserted": 69_985}


def test_a_halting_screen_says_which_rows_failed(duck, write):
    screens = [{"type": "expect_column_values_to_not_be_null", "column": "v", "action": "halt"}]
    path = write("a.csv", "id,v\n71,\n72,x\n73,\n")
    with pytest.raises(dw.HaltError, match=r"See id = 71, a\.csv line 2; id = 73, a\.csv line 4\. Correct"):
        dw.load(path, duck.table("t"), key="id", screens=screens)
    with pytest.raises(dw.HaltError, match="line 4") as error:
        dw.load(path, duck.table("t"), key="id", screens=screens, sensitive="id")
    assert "73" not in str(error.value)


@pytest.mark.parametrize("name", ["a\0b", "__[POSTCOMPILE_x]"])
def test_a_name_that_sql_cannot_hold_is_refused(duck, name):
    with pytest.raises(dw.DataError, match="cannot be written in SQL"):
        dw.load(frame((1, 2), names=f"id {name}"), duck.table("t"), key="id")
