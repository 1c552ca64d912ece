"""One value that is not in a database's encoding holds back its row, and no other."""

import json

import openpyxl
import pytest

import dwtools as dw
from dwtools.ledger import chain
from dwtools.ledger.chain import run_hash
from tests.mapping.test_mapping import workbook
from tests.support.databases import Db
from tests.support.helpers import counts, frame

pytestmark = pytest.mark.engines

# The engine, the encoding, and bytes that are no text in it.
SOURCES = [
    ("sqlite", "", "636166e9"),
    *(
        pytest.param(*source, marks=pytest.mark.thorough)
        for source in [
            ("postgresql", "SQL_ASCII", "636166e9"),
            ("postgresql", "SQL_ASCII", "eda080"),
            ("postgresql", "WIN1252", "6181"),
            ("mariadb", "utf8mb4", "61eda080"),
            ("mariadb", "cp1250", "6181"),
        ]
    ),
]


@pytest.fixture
def new_encoded(postgresql_server, new_db):
    """Makes a PostgreSQL database in an encoding."""

    def new(encoding):
        db = new_db("postgresql")
        name = db.url.database
        server = Db("postgresql", postgresql_server)
        server.run(f"DROP DATABASE {name}", f"CREATE DATABASE {name} ENCODING '{encoding}' TEMPLATE template0")
        return Db("postgresql", db.url.update_query_dict({"client_encoding": "UTF8"}))

    return new


def source_with(request, engine, encoding, faulty):
    """A table of three rows, of which the second has the faulty bytes."""
    if engine == "postgresql":
        db = request.getfixturevalue("new_encoded")(encoding)
    else:
        db = request.getfixturevalue("new_db")(engine)
    charset = f" CHARACTER SET {encoding}" if engine == "mariadb" else ""
    value = {
        "sqlite": f"CAST(x'{faulty}' AS TEXT)",
        "postgresql": f"convert_from('\\x{faulty}', '{encoding}')",
        "mariadb": f"x'{faulty}'",
    }[engine]
    db.run(
        f"CREATE TABLE s (id INT PRIMARY KEY, name VARCHAR(20){charset})",
        "INSERT INTO s VALUES (1, 'í§ é?'), (3, NULL)",
        f"INSERT INTO s VALUES (2, {value})",
    )
    return db


@pytest.mark.parametrize(("engine", "encoding", "faulty"), SOURCES)
def test_a_sources_undecodable_value_is_held(request, duck, engine, encoding, faulty):
    db = source_with(request, engine, encoding, faulty)
    result = dw.load(db.table("s"), duck.table("t"))
    assert counts(result) == {"inserted": 2, "suspended": 1}
    assert duck.read("t") == [(1, "í§ é?"), (3, None)]
    ((key, reason, values),) = duck.rows("SELECT row_key, reason, row_values FROM dw_suspended")
    assert key == '{"id":2}'
    assert reason.startswith("Column 'name' holds bytes that are not text")
    assert faulty in values
    assert dw.diff(db.table("s"), duck.table("t"), key="id").unchanged == 2
    with pytest.raises(dw.DataError, match="Column 'name' holds bytes"):
        db.table("s").to_arrow()

    db.run("UPDATE s SET name = 'mended' WHERE id = 2", "DELETE FROM s WHERE id = 3")
    result = dw.load(db.table("s"), duck.table("t"))
    assert result.ok
    assert duck.read("t") == [(1, "í§ é?"), (2, "mended")]


@pytest.mark.parametrize(("engine", "encoding", "faulty"), SOURCES[:2])
@pytest.mark.parametrize("options", [{"cursor": "id"}, {"split": 3, "key": ["name", "id"]}, {"hashed": "name"}])
def test_no_kind_of_read_or_retry_lets_it_in(request, duck, monkeypatch, engine, encoding, faulty, options):
    monkeypatch.setenv("DWTOOLS_HASH_KEY", "0123456789abcdef" * 4)
    db = source_with(request, engine, encoding, faulty)
    for _ in range(2):
        assert dw.load(db.table("s"), duck.table("t"), **options).held == 1
        assert duck.rows("SELECT id FROM t") == [(1,), (3,)]


@pytest.mark.parametrize("rule", ["", "|||upper(name)", "||||a=b|other"], ids=["copied", "expression", "value map"])
def test_a_mapping_holds_it(request, duck, rule):
    db = source_with(request, *SOURCES[0])
    db.run("UPDATE s SET name = 'a' WHERE id = 1")
    mapping = workbook(f"ehr|s|id|person|person_id||x\nehr|s|name|person|name|text{rule}")
    dw.consolidate(mapping, duck.dw, sources={"ehr": db.dw})
    assert duck.value("SELECT count(*) FROM dw_suspended") == 1
    assert duck.value("SELECT count(*) FROM person WHERE dw_source = 'ehr'") == 2


def test_a_backup_does_not_respell_it(request, tmp_path):
    db = source_with(request, *SOURCES[0])
    with pytest.raises(dw.DataError, match="Column 'name' holds bytes"):
        dw.backup(tmp_path / "backups", warehouse=db.dw)


@pytest.mark.thorough
@pytest.mark.parametrize("load", [dw.load, dw.scd])
def test_a_character_that_the_target_lacks_is_held(new_encoded, load):
    db = new_encoded("LATIN1")
    rows = frame(("a", "é\\u20ac"), ("b", "5 € 😀\\"), ("漢", "c"))
    assert counts(load(rows, db.table("t"), key="id", missing="keep")) == {"inserted": 1, "suspended": 2}
    result = load(frame(("d", "d")), db.table("t"), key="id", missing="keep")
    assert result.held == 2
    assert load(rows, db.table("t"), key="id", missing="keep").held == 2
    assert db.rows("SELECT id, v FROM t WHERE id IS NOT NULL") == [("a", "é\\u20ac"), ("d", "d")]
    held = db.rows("SELECT row_values, reason FROM dw_suspended")
    assert {tuple(json.loads(values).values()): reason.partition(" outside")[0] for values, reason in held} == {
        ("b", "5 € 😀\\"): "Column 'v' holds a character",
        ("漢", "c"): "Column 'id' holds a character",
    }
    assert load(frame(("b", "5 EUR")), db.table("t"), key="id", missing="keep").held == 1


@pytest.mark.thorough
@pytest.mark.parametrize("load", [dw.load, dw.scd])
def test_a_steward_corrects_a_character_that_the_target_lacks(new_encoded, load):
    db = new_encoded("LATIN1")
    rows = frame(("a", "a"), ("b", "5 €"))
    load(rows, db.table("t"), key="id")
    dw.export_held(db.table("t"), "held.xlsx")
    book = openpyxl.load_workbook("held.xlsx")
    (cell,) = [cell for row in book.active for cell in row if cell.value == "5 €"]
    cell.value = "5 EUR"
    book.save("held.xlsx")
    assert load(rows, db.table("t"), key="id", corrected="held.xlsx").ok
    assert load(rows, db.table("t"), key="id").ok
    assert db.rows("SELECT id, v FROM t WHERE id IS NOT NULL") == [("a", "a"), ("b", "5 EUR")]
    assert dw.trail(db.dw).ok
    dw.restore(dw.backup("backup", warehouse=db.dw).folder, "restored.duckdb")
    assert dw.trail("restored.duckdb").ok


@pytest.mark.thorough
@pytest.mark.parametrize("key", ["漢", "a\0", "k" * 3000], ids=["character", "NUL", "long"])
def test_a_snapshot_holds_a_key_that_the_target_cannot_store(new_encoded, key):
    db = new_encoded("LATIN1")
    for _ in range(2):
        assert dw.scd(frame(("a", 1), (key, 2)), db.table("t"), key="id", missing="delete").held == 1
    assert db.rows("SELECT id, v FROM t WHERE id IS NOT NULL") == [("a", 1)]


@pytest.mark.thorough
@pytest.mark.parametrize("is_hashed_as_in_0_2", [False, True])
def test_the_trail_of_a_plan_with_a_character_that_the_target_lacks(
    is_hashed_as_in_0_2, new_encoded, write, monkeypatch
):
    db = new_encoded("LATIN1")
    write("a.csv", "id,v\n1,a\n")
    screen = "{type: expect_column_values_to_be_in_set, column: v, value_set: [a, €]}"
    write("params/connections.yml", f"wh: '{db.spelled}'")
    write("params/plan.yml", f"warehouse: wh\ntables: {{a: {{from: a.csv, screens: [{screen}]}}}}")
    with monkeypatch.context() as patch:
        if is_hashed_as_in_0_2:
            patch.setattr(chain, "run_hash", lambda row: run_hash(row | {"plan": row["plan"].replace("\\u20ac", "€")}))
        run = dw.start_run()
        run.load()
        assert run.finish().ok
    assert dw.trail(db.dw).ok
    db.run("UPDATE dw_runs SET plan = replace(plan, 'u20ac', 'u20ad')")
    assert not dw.trail(db.dw).ok


@pytest.mark.thorough
def test_a_latin1_column_of_mariadb_is_widened_instead(new_db):
    db = new_db("mariadb")
    db.run("CREATE TABLE t (id INT, v VARCHAR(9) CHARACTER SET latin1)")
    assert dw.load(frame((1, "漢😀")), db.table("t"), key="id").ok
    assert db.read("t") == [(1, "漢😀")]
