"""Rows that a policy hides are never taken for deleted, or for absent."""

import pytest

import dwtools as dw
from tests.mapping.test_mapping import workbook
from tests.support import servers
from tests.support.helpers import counts, frame

pytestmark = [pytest.mark.engines, pytest.mark.thorough]

HALT = r"row security on s may hide rows from this login"


@pytest.fixture
def owner(new_db):
    db = new_db("postgresql")
    login = db.url.database
    db.run(
        f"CREATE USER {login} PASSWORD '{servers.PASSWORD}'",
        "CREATE TABLE s (id int PRIMARY KEY, v text, at int)",
        "INSERT INTO s SELECT n, 'a', n FROM generate_series(1, 40) AS n",
        "CREATE VIEW seen WITH (security_invoker) AS SELECT * FROM s",
        f"GRANT ALL ON SCHEMA public TO {login}",
        f"GRANT ALL ON s, seen TO {login}",
    )
    return db


@pytest.fixture
def ehr(owner):
    return dw.connect(owner.url.set(username=owner.url.database))


def hide(owner, table="s"):
    owner.run(f"ALTER TABLE {table} ENABLE ROW LEVEL SECURITY", f"CREATE POLICY few ON {table} USING (id <= 30)")


@pytest.mark.parametrize(
    ("source", "options"),
    [("s", {}), ("seen", {}), ("s", {"split": 2}), ("s", {"cursor": "at"}), ("SELECT * FROM s", {"missing": "delete"})],
)
def test_a_new_policy_halts_a_load_until_it_is_accepted(owner, ehr, duck, source, options):
    rows = ehr.query(source) if " " in source else ehr.table(source)
    options = options | {"key": "id"}
    dw.load(rows, duck.table("t"), **options)
    hide(owner)
    for target in ("t", "new"):
        with pytest.raises(dw.HaltError, match=HALT):
            dw.load(rows, duck.table(target), **options)
    with pytest.raises(dw.HaltError, match=HALT):
        dw.reconcile(rows, duck.table("t"), repair=True)
    assert duck.table("t").count() == 40
    assert counts(dw.load(rows, duck.table("t"), row_security="accept", **options)) == {"unchanged": 30, "deleted": 10}
    assert dw.reconcile(rows, duck.table("t")).ok


def test_a_dimension_closes_no_version_for_a_policy(owner, ehr, duck):
    dw.scd(ehr.table("s"), duck.table("h"), key="id")
    hide(owner)
    with pytest.raises(dw.HaltError, match=HALT):
        dw.scd(ehr.table("s"), duck.table("h"), key="id")
    assert dw.scd(ehr.table("s"), duck.table("h"), key="id", row_security="accept").deleted == 10
    assert dw.reconcile(ehr.table("s"), duck.table("h")).ok


def test_accepting_one_policy_of_a_shared_snapshot_accepts_no_other(owner, ehr, duck, write):
    hide(owner)
    url = ehr.address.url.render_as_string(hide_password=False)
    write("params/connections.yml", f"ehr: '{url}'\nwh: '{duck.spelled}'")
    tables = "  a: {from: 'ehr:s', row_security: accept}\n  b: {from: 'ehr:s'}\n"
    write("params/plan.yml", f"warehouse: wh\nsnapshot: [ehr]\ntables:\n{tables}")
    run = dw.start_run(dw.read_plan())
    run.load()
    assert not run.finish().ok
    assert duck.rows("SELECT DISTINCT table_name, status FROM dw_loads") == [
        ("a", "loaded"),
        ("a", "verified"),
        ("b", "halted"),
    ]
    assert duck.table("a").count() == 30
    with ehr.snapshot() as frozen:
        assert dw.load(frozen.table("s"), duck.table("c"), row_security="accept").inserted == 30
        with pytest.raises(dw.HaltError, match=HALT):
            frozen.table("s").count()


def test_other_readers_refuse_unless_the_connection_accepts(owner, ehr, duck, tmp_path):
    hide(owner)
    accepting = dw.connect(ehr.address.url.update_query_dict({"row_security": "accept"}))
    visible = accepting.table("s").to_arrow()
    assert len(visible) == 30
    for read in (
        lambda db: db.table("s").count(),
        lambda db: db.table("s").export("s.csv"),
        lambda db: dw.diff(db.table("s"), visible, key="id"),
        lambda db: dw.profile(db.table("s")),
        lambda db: dw.backup(tmp_path / "backups", warehouse=db),
    ):
        with pytest.raises(dw.HaltError, match=HALT):
            read(ehr)
        read(accepting)
    assert len(ehr.table("s").preview().rows) == 10
    with pytest.raises(dw.ConfigError, match="can only be accept"):
        dw.connect(ehr.address.url.update_query_dict({"row_security": "off"})).tables()


def test_a_mappings_source_is_refused(owner, ehr, duck):
    mapping = workbook("ehr|s|id|person|person_id||x\nehr|s|v|person|v|text")
    dw.consolidate(mapping, duck.dw, sources={"ehr": ehr})
    hide(owner)
    with pytest.raises(dw.Error, match=HALT):
        dw.consolidate(mapping, duck.dw, sources={"ehr": ehr})
    assert duck.value("SELECT count(*) FROM person WHERE v = 'a'") == 40


def test_a_targets_hidden_rows_are_not_loaded_twice(owner, ehr):
    rows = frame((1, "a"), (31, "b"))
    dw.load(rows, ehr.table("t"), key="id")
    hide(owner, "t")
    owner.run("ALTER TABLE t FORCE ROW LEVEL SECURITY")
    with pytest.raises(dw.HaltError, match="row security on t"):
        dw.load(rows, ehr.table("t"), key="id", row_security="accept")
    assert owner.read("t") == [(1, "a"), (31, "b")]


def test_an_audit_layer_is_not_read_past_a_policy(owner, ehr, duck):
    dw.install_audit(owner.table("s"))
    owner.run(f"GRANT SELECT ON ALL TABLES IN SCHEMA public TO {owner.url.database}")
    dw.load(ehr.table("s"), duck.table("t"), capture="audit")
    hide(owner)
    owner.run("UPDATE s SET v = 'hidden' WHERE id = 40")
    for login in (ehr, dw.connect(ehr.address.url.update_query_dict({"row_security": "accept"}))):
        with pytest.raises(dw.HaltError, match="row security for this login"):
            dw.load(login.table("s"), duck.table("t"), capture="audit")
    assert duck.rows("SELECT count(*), max(v) FROM t") == [(40, "a")]
