"""A row that the table's own constraints refuse is held, and the others load."""

import pyarrow as pa
import pytest

import dwtools as dw
from dwtools.dialects.duckdb.session import DuckDBSession
from tests.capture.test_debezium import event
from tests.support.databases import not_on_trino
from tests.support.helpers import counts, frame

SECRET = "canary"


@pytest.fixture
def db(db):
    not_on_trino(db, "Iceberg has no constraints but NOT NULL")
    return db


def load(db, *rows, names="id v", **options):
    how = {"key": "id", "missing": "delete", "max_delete": 1.0} | options
    return dw.load(frame(*rows, names=names), db.table("t"), **how)


def reasons(result):
    return {row["row_key"]: row["reason"] for row in result.suspense.to_arrow().to_pylist()}


def test_each_kind_of_constraint_holds_its_row_until_it_can_load(db):
    db.run(
        "CREATE TABLE parents (id BIGINT PRIMARY KEY)",
        "INSERT INTO parents VALUES (1)",
        "CREATE TABLE t (id BIGINT, v BIGINT, mail VARCHAR(40), parent BIGINT, CONSTRAINT small CHECK (v < 100), "
        "CONSTRAINT one_mail UNIQUE (mail), CONSTRAINT has_parent FOREIGN KEY (parent) REFERENCES parents (id))",
    )
    how = {"names": "id v mail parent", "missing": "keep"}
    load(db, (1, 1, "a", 1), (2, 2, "b", 1), **how)
    rows = [(1, 987654, "a", 1), (2, 5, "b", 1), (4, 4, SECRET, 1), (3, 3, SECRET, 1), (5, 5, "e", 987654)]

    result = load(db, *rows, **how)
    assert counts(result) == {"inserted": 1, "updated": 1, "suspended": 3}
    assert db.read("t") == [(1, 1, "a", 1), (2, 5, "b", 1), (3, 3, SECRET, 1)]
    found = reasons(result)
    for key, words in {1: ("CHECK", "small", "v < 100"), 4: ("UNIQUE", "mail"), 5: ("FOREIGN KEY", "parent")}.items():
        reason = found[f'{{"id":{key}}}']
        assert words[0] in reason and any(name in reason for name in words[1:])
    told = repr([found, db.run("SELECT message FROM dw_error_events"), db.run("SELECT message FROM dw_loads")])
    assert SECRET not in told and "987654" not in told
    assert db.rows("SELECT kind FROM dw_error_events") == [("suspended",)] * 3

    assert counts(load(db, *rows, **how, dry_run=True)) == {"unchanged": 2, "suspended": 3}
    for repair in (False, True):
        check = dw.reconcile(frame(*rows, names=how["names"]), db.table("t"), repair=repair)
        assert (check.found.differing, check.held, check.ok) == (0, 3, False)

    db.run("INSERT INTO parents VALUES (987654)")
    later = load(db, (3, 3, "c", 1), **how)
    assert (later.reprocessed, later.held) == (2, 1)
    assert db.rows("SELECT id, mail FROM t") == [(1, "a"), (2, "b"), (3, "c"), (4, SECRET), (5, "e")]
    assert db.value("SELECT count(*) FROM dw_suspended") == 3


def test_rows_that_only_wait_for_each_other_all_load(db):
    db.run(
        "CREATE TABLE t (id BIGINT PRIMARY KEY, boss BIGINT, seat BIGINT UNIQUE, FOREIGN KEY (boss) REFERENCES t (id))"
    )
    staff = [(1, 2, 1), (2, 3, 2), (3, None, 3), (4, 3, 4), (5, 3, 5), (6, 3, 6)]
    assert counts(load(db, *staff, names="id boss seat")) == {"inserted": 6}

    # Each takes the next one's seat, and the last has a boss who is new.
    moved = [*staff[:3], (4, 3, 5), (5, 3, 6), (6, 7, 8), (7, 3, 7)]
    assert counts(load(db, *moved, names="id boss seat")) == {"unchanged": 3, "updated": 3, "inserted": 1}
    assert db.read("t") == moved

    orphans = load(db, *moved, (8, 9, 9), (9, 99, 10), names="id boss seat")
    assert list(reasons(orphans)) == ['{"id":8}', '{"id":9}']


def test_a_swap_of_unique_values_loads_whole_or_is_held_whole(db):
    deferred = "DEFERRABLE INITIALLY DEFERRED" if db.engine == "postgresql" else ""
    db.run(f"CREATE TABLE t (id BIGINT, v BIGINT CHECK (v < 100), UNIQUE (v) {deferred})")
    load(db, (1, 1), (2, 2), (3, 3))
    result = load(db, (1, 2), (2, 1), (3, 100), (4, 4), (5, 4))
    if db.engine in ("duckdb", "postgresql"):  # they look at a statement's rows together
        assert (result.held, db.read("t")) == (2, [(1, 2), (2, 1), (3, 3), (4, 4)])
    else:
        assert (result.held, db.read("t")) == (4, [(1, 1), (2, 2), (3, 3), (4, 4)])


@pytest.mark.thorough
def test_a_row_that_cannot_be_deleted_stays_and_needs_attention_every_night(db, new_db):
    source = new_db("sqlite")
    source.run("CREATE TABLE s (id INTEGER PRIMARY KEY, seen INTEGER)", "INSERT INTO s VALUES (1, 1), (2, 2), (3, 3)")
    db.run(
        "CREATE TABLE t (id BIGINT PRIMARY KEY, seen BIGINT)",
        "CREATE TABLE notes (t_id BIGINT, FOREIGN KEY (t_id) REFERENCES t (id))",
    )
    tables = source.table("s"), db.table("t")
    dw.load(*tables, cursor="seen")
    db.run("INSERT INTO notes VALUES (1)")
    source.run("DELETE FROM s WHERE id < 3", "INSERT INTO s VALUES (4, 4)")

    check = dw.reconcile(*tables, repair=True)
    assert (check.repaired, check.ok) == (2, False)
    assert db.rows("SELECT id FROM t") == [(1,), (3,), (4,)]
    assert db.rows("SELECT row_key FROM dw_error_events WHERE kind = 'repair'") == [('{"id":2}',), ('{"id":4}',)]
    night = dw.load(*tables, cursor="seen")
    assert (night.deleted, night.rows, night.ok) == (0, 3, False)
    assert "still has 1 row" in night.attention[0] and "FOREIGN KEY" in night.attention[0]

    db.run("DELETE FROM notes")
    night = dw.load(*tables, cursor="seen")
    assert (night.deleted, night.ok) == (1, True)


def test_a_flagged_delete_that_is_refused_is_held(duck):
    duck.run(
        "CREATE TABLE t (id BIGINT PRIMARY KEY, gone BOOLEAN)", "CREATE TABLE notes (t_id BIGINT REFERENCES t (id))"
    )
    how = {"names": "id gone", "deleted": "gone", "missing": "keep"}
    load(duck, (1, False), (2, False), **how)
    duck.run("INSERT INTO notes VALUES (1)")
    result = load(duck, (1, True), (2, True), **how)
    assert (result.deleted, result.held) == (1, 1)
    assert "notes.t_id to t" in reasons(result)['{"id":1}']


def test_without_a_key_only_the_refused_copies_are_held(duck):
    duck.run("CREATE TABLE t (id BIGINT UNIQUE, v BIGINT CHECK (v < 100))")
    rows = [(1, 1), (1, 1), (2, 100), (3, 3)]
    assert counts(load(duck, *rows, key=None)) == {"inserted": 2, "suspended": 2}
    for dry_run in (True, False):
        assert counts(load(duck, *rows, key=None, dry_run=dry_run)) == {"unchanged": 2, "suspended": 2}
    assert duck.read("t") == [(1, 1), (3, 3)]


def test_a_required_column_that_the_source_lacks_holds_new_rows_while_a_new_column_is_added(db):
    db.run("CREATE TABLE t (id BIGINT, v BIGINT, owner BIGINT NOT NULL)", "INSERT INTO t VALUES (1, 1, 7)")
    result = load(db, (1, 2, "x"), (2, 2, "y"), names="id v new", adopt=True)
    assert db.read("t") == [(1, 2, 7, "x")]
    assert "NOT NULL" in reasons(result)['{"id":2}'] and "owner" in reasons(result)['{"id":2}']
    assert ("new", "added") in [(change.column, change.change) for change in result.schema_changes]


CASELESS = {
    "duckdb": ["CREATE TABLE t (id BIGINT, v TEXT)", "CREATE UNIQUE INDEX once ON t (lower(v))"],
    "sqlite": ["CREATE TABLE t (id BIGINT, v TEXT COLLATE NOCASE)", "CREATE UNIQUE INDEX once ON t (v) WHERE id > 0"],
    "mariadb": ["CREATE TABLE t (id BIGINT, v VARCHAR(20) COLLATE utf8mb4_general_ci, UNIQUE KEY once (v))"],
    "postgresql": ["CREATE TABLE t (id BIGINT, v TEXT)", "CREATE UNIQUE INDEX once ON t (lower(v)) WHERE id > 0"],
}


def test_the_engine_judges_expressions_and_collations(db):
    db.run(*CASELESS.get(db.engine, CASELESS["postgresql"]))
    result = load(db, (1, SECRET), (2, SECRET.upper()), (3, "other"))
    assert db.read("t") == [(1, SECRET), (3, "other")]
    assert SECRET not in reasons(result)['{"id":2}'].lower()


RAISING = [pytest.param("sqlite", how, marks=pytest.mark.thorough) for how in ("ABORT", "FAIL", "ROLLBACK")] + [
    pytest.param("mariadb", "", marks=pytest.mark.thorough),
    ("duckdb", ""),
]


@pytest.mark.parametrize(("engine", "how"), RAISING)
def test_a_trigger_that_raises_holds_its_row(new_db, engine, how):
    db = new_db(engine)
    load(db, (1, "a"))
    triggers = {
        "sqlite": f"BEFORE INSERT ON t WHEN new.id = 3 BEGIN SELECT RAISE({how}, '{SECRET}'); END",
        "mariadb": "BEFORE INSERT ON t FOR EACH ROW IF new.id = 3 THEN "
        "SIGNAL SQLSTATE '45000' SET MESSAGE_TEXT = new.v; END IF",
        "duckdb": "AFTER INSERT ON t FOR EACH STATEMENT INSERT INTO seen SELECT error(v) FROM t WHERE id = 3",
    }
    db.run("CREATE TABLE seen (v TEXT)", f"CREATE TRIGGER picky {triggers[engine]}")
    result = load(db, (1, "b"), (2, "b"), (3, SECRET), (4, "b"))
    assert db.read("t") == [(1, "b"), (2, "b"), (4, "b")]
    assert reasons(result) == {
        '{"id":3}': "t refused this row, by a trigger or function that raised an error. Correct it, or the table."
    }


@pytest.mark.thorough
def test_postgresqls_own_types_hold_what_they_refuse(new_db):
    db = new_db("postgresql")
    db.run(
        "CREATE TYPE mood AS ENUM ('glad'); CREATE DOMAIN age AS bigint CONSTRAINT adult CHECK (VALUE >= 18)",
        "CREATE TABLE t (id bigint, m mood, a age, j jsonb)",
    )
    good = (1, "glad", 30, "{}")
    bad = [(2, SECRET, 30, "{}"), (3, "glad", 3, "{}"), (4, "glad", 30, SECRET), (5, "glad", 30, "{ }")]
    found = list(reasons(load(db, good, *bad, names="id m a j")).values())
    assert db.read("t") == [good]
    assert [word in reason for word, reason in zip(("'m'", "adult", "'j'", "spell"), found, strict=True)] == [True] * 4
    assert SECRET not in repr(found)


def test_duckdbs_own_types_hold_what_they_would_refuse_or_change(duck):
    duck.run("CREATE TABLE t (id BIGINT, m ENUM ('glad'), u UUID, l INTEGER[], j JSON)")
    good = {"id": 0, "m": "glad", "u": "a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11", "l": "[1,2]", "j": "{ }"}
    bad = {"m": "sad", "u": "B" * 32, "l": "[1.5,2]", "j": "{"}
    rows = [good, *(good | {"id": id, name: value} for id, (name, value) in enumerate(bad.items(), 1))]
    result = dw.load(pa.Table.from_pylist(rows), duck.table("t"), key="id")
    assert [row.reason.split()[1] for row in result.first_held] == [repr(name) for name in bad]
    assert duck.read("t") == [tuple(good.values())]


@pytest.mark.thorough
def test_sqlite_checks_a_deferred_foreign_key_and_passes_over_one_that_it_cannot_check(new_db):
    db = new_db("sqlite")
    db.run(
        "CREATE TABLE parents (id INTEGER PRIMARY KEY, code INTEGER)",
        "INSERT INTO parents VALUES (1, 1)",
        "CREATE TABLE t (id INTEGER, v INTEGER REFERENCES parents (id) DEFERRABLE INITIALLY DEFERRED)",
        "CREATE TABLE loose (id INTEGER, v INTEGER REFERENCES parents (code))",
    )
    assert (load(db, (1, 1), (2, 9)).held, db.read("t")) == (1, [(1, 1)])
    assert dw.load(frame((1, 1)), db.table("loose"), key="id").inserted == 1


@pytest.mark.thorough
def test_a_dimension_holds_the_change_and_keeps_its_current_version(main_db):
    db = main_db
    not_on_trino(db, "Iceberg has no constraints but NOT NULL")

    def changes(*rows):
        return dw.scd(frame(*rows, names="id v day"), db.table("t"), key="id", effective="day", types={"day": "date"})

    changes((1, 1, "2026-01-01"), (2, 2, "2026-01-01"))
    db.run("CREATE UNIQUE INDEX once ON t (v)")
    result = changes((1, 2, "2026-02-01"), (2, 5, "2026-02-01"), (2, 1, "2026-03-01"), (3, 3, "2026-02-01"))
    assert result.held == 2
    assert db.rows("SELECT id, v FROM t WHERE dw_is_current") == [(1, 1), (2, 5), (3, 3)]

    db.run("DROP INDEX once" + (" ON t" if db.engine == "mariadb" else ""))
    assert changes((3, 3, "2026-02-01")).ok
    assert db.rows("SELECT id, v FROM t") == [(1, 1), (1, 2), (2, 1), (2, 2), (2, 5), (3, 3)]


@pytest.mark.thorough
def test_a_held_fact_infers_no_member(duck):
    dw.scd(frame((1, "Ann"), names="patient name"), duck.table("dim"), key="patient", as_of="2026-01-01")

    def visits(*rows):
        keys = {"patient_key": dw.Lookup(duck.table("dim"), on="patient")}
        return dw.fact(frame(*rows, names="id patient v"), duck.table("t"), key="id", missing="keep", dimensions=keys)

    visits((1, 1, 1))
    duck.run("CREATE UNIQUE INDEX once ON t (v)")
    assert counts(visits((2, 8, 1), (3, 9, 3))) == {"inserted": 1, "suspended": 1}
    assert duck.rows("SELECT patient FROM dim WHERE patient IS NOT NULL") == [(1,), (9,)]
    assert duck.rows("SELECT id, dim.patient FROM t JOIN dim ON dw_key = patient_key") == [(1, 1), (3, 9)]


@pytest.mark.thorough
def test_a_feeds_refused_events_wait_until_a_later_one_replaces_them(duck):
    duck.run("CREATE TABLE t (id BIGINT, v BIGINT CHECK (v < 100))")

    def follow(*events):
        return dw.load(list(events), duck.table("t"), key="id", capture="debezium")

    result = follow(
        event("c", {"id": 1, "v": 1}),
        event("u", {"id": 1, "v": 100}, lsn=2),
        event("u", {"id": 1, "v": 101}, lsn=3),
        event("c", {"id": 2, "v": 2}, lsn=4),
    )
    assert (result.held, duck.read("t")) == (2, [(1, 1), (2, 2)])
    assert follow(event("u", {"id": 1, "v": 9}, lsn=5)).ok
    assert duck.read("t") == [(1, 9), (2, 2)]


@pytest.mark.thorough
def test_a_few_bad_rows_among_many_take_few_statements(duck, monkeypatch):
    duck.run("CREATE TABLE t (id BIGINT, v BIGINT UNIQUE CHECK (v >= 0))")
    values = list(range(50_000))
    values[777] = -1
    values[40_000] = 5
    inserts = []
    insert = DuckDBSession.insert
    monkeypatch.setattr(DuckDBSession, "insert", lambda *arguments: inserts.append(1) or insert(*arguments))
    result = dw.load(pa.table({"id": range(50_000), "v": values}), duck.table("t"), key="id")
    assert (result.inserted, list(reasons(result))) == (49_998, ['{"id":777}', '{"id":40000}'])
    assert len(inserts) < 150


def test_a_table_that_refuses_too_many_rows_halts_its_load(duck, monkeypatch):
    monkeypatch.setattr("dwtools.loading.constraint_search.MOST_REFUSALS", 2)
    duck.run("CREATE TABLE t (id BIGINT, v BIGINT CHECK (v < 0))")
    with pytest.raises(dw.HaltError, match=r"too many.*CHECK constraint.*v < 0"):
        load(duck, (1, 1), (2, 2), (3, 3), (4, -4))
    assert duck.read("t") == []


@pytest.mark.thorough
def test_the_limit_of_refusals_is_the_one_that_the_manual_states(new_db):
    db = new_db("sqlite")
    db.run("CREATE TABLE t (id INTEGER, v INTEGER CHECK (v < 0))")
    with pytest.raises(dw.HaltError, match="over 20,000 times"):
        dw.load(pa.table({"id": range(20_100), "v": range(20_100)}), db.table("t"), key="id")
    assert db.read("t") == []


@pytest.mark.parametrize("action", ["IGNORE", "REPLACE"])
def test_a_tables_own_answer_to_a_conflict_loses_no_row(new_db, action):
    db = new_db("sqlite")
    db.run(f"CREATE TABLE t (id INTEGER PRIMARY KEY, v TEXT UNIQUE ON CONFLICT {action})")
    dw.load(frame((1, "a")), db.table("t"), key="id")
    result = dw.load(frame((1, "a"), (2, "a"), (3, "b")), db.table("t"), key="id")
    assert (db.read("t"), result.held) == ([(1, "a"), (3, "b")], 1)


@pytest.mark.thorough
@pytest.mark.parametrize("engine", ["sqlite", "postgresql", "mariadb"])
@pytest.mark.parametrize("rule", ["PRIMARY KEY", "UNIQUE"])
def test_an_edit_without_a_key_does_not_cascade(new_db, engine, rule):
    db = new_db(engine)
    db.run(
        f"CREATE TABLE t (id INTEGER {rule}, v TEXT)",
        "CREATE TABLE child (p INTEGER REFERENCES t (id) ON DELETE CASCADE)",
    )
    dw.load(frame((1, "a"), (2, "b")), db.table("t"))
    db.run("INSERT INTO child VALUES (1)")
    edited = frame((1, "z"), (2, "b"))
    with pytest.raises(dw.HaltError, match="on to child"):
        dw.load(edited, db.table("t"), missing="delete")
    assert dw.load(edited, db.table("t"), key="id", adopt=True).updated == 1
    assert db.rows("SELECT p FROM child") == [(1,)]


def test_a_sqlite_trigger_keeps_its_own_way_with_conflicts(new_db):
    db = new_db("sqlite")
    db.run(
        "CREATE TABLE t (id INTEGER PRIMARY KEY, region TEXT, has_conflict INTEGER)",
        "CREATE TABLE seen (region TEXT PRIMARY KEY)",
        "CREATE TRIGGER g AFTER INSERT ON t BEGIN INSERT OR IGNORE INTO seen VALUES (new.region); END",
    )
    rows = frame((1, "a", 0), (2, "a", 0), names="id region has_conflict")
    assert dw.load(rows, db.table("t"), key="id").inserted == 2
