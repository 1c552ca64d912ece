"""Which tables a query reads, through views and users' functions."""

import pytest

from dwtools.dialects import Query
from dwtools.dialects.reads import Tracer
from dwtools.dialects.sql_words import maybe_tables


@pytest.mark.parametrize(
    ("sql", "tables"),
    [
        ('SELECT a, b FROM t, s.u x JOIN c.s."V w" ON f(p, q) WHERE k IN (1, n)', ["t", "s.u", "s.v w"]),
        ("SELECT * FROM (SELECT a, b FROM t) x, `u` ORDER BY a, b", ["t", "u"]),
        ("$body$SELECT 1 FROM /* the new one */ ONLY t$body$", ["t"]),
        ("SELECT coalesce(k, region), 'from a', '--' FROM t -- it's not from b\n JOIN u", ["t", "u"]),
        ("FOR r IN SELECT * FROM t LOOP RAISE NOTICE '%', r; END LOOP;", ["t"]),
    ],
)
def test_the_tables_in_a_body(sql, tables):
    assert list(map(str, maybe_tables(sql))) == tables


def read_by(db, sql):
    with db.dw.session() as session:
        reads = Tracer(session).trace([Query(sql)])
    return sorted(table.name for table in reads.tables), reads.is_complete


def test_a_function_is_found_by_a_quoted_name_and_through_another(duck):
    duck.run("CREATE TABLE t (v INTEGER)", "CREATE MACRO inner_sum() AS (SELECT sum(v) FROM t)")
    duck.run('CREATE MACRO "Total Sales"() AS inner_sum()')
    assert read_by(duck, 'SELECT "Total Sales"()') == (["t"], True)
    assert read_by(duck, "SELECT * FROM query_table('t')") == ([], False)


def test_postgresql_calls_a_function_as_a_field_and_in_its_own_search_path(new_db):
    pg = new_db("postgresql")
    pg.run("CREATE SCHEMA other", "CREATE TABLE other.t (v integer)", "CREATE TABLE r (id integer)")
    pg.run("CREATE FUNCTION g(r) RETURNS bigint SET search_path = other LANGUAGE sql AS 'SELECT sum(v) FROM t'")
    assert read_by(pg, "SELECT r.g FROM r") == (["r", "t"], True)
