"""The JSON keys and lock names that releases share. A failure here is a change to a stored format."""

import json
from dataclasses import dataclass, fields
from typing import Annotated

import pytest

import dwtools as dw
from dwtools.capture.debezium.stream import Stream
from dwtools.core import lock_names
from dwtools.core.stored_json import Key, from_json, keys_of, to_json
from dwtools.dialects.trino.commits import Step
from dwtools.distribution.bindings import Binding
from dwtools.ledger.aggregates import Aggregate
from dwtools.ledger.dimensions import Dimension
from dwtools.ledger.lookups import Reference
from dwtools.ledger.positions import LoadState, Owner
from dwtools.ledger.runs import Terms
from dwtools.propagation.publishing import Control
from dwtools.tables.conversion.text import ParseFormat

KEYS = {
    Owner: "kind places rows key cursor capture keeps",
    LoadState: "columns untyped options read_at rows date_order decimal hashes unstored bookmark truncations own "
    "batches filled vanished unmissed deliveries turned plan planned_at former_plan",
    Dimension: "rows swept_at key parts design masks always beside form is_copy revision",
    Reference: "on at time_zone unknown key kind",
    Aggregate: "schema kind through types design columns versions revisions first_loads base_rows rows rebuild",
    Terms: "is_part verified after file project beside",
    Binding: "workspace schema dataset client is_per_client is_shared origin read_at held",
    Stream: "by_position_until furthest latest last_sent snapshot columns columns_at unfilled",
    ParseFormat: "date_order decimal",
    Step: "sql name schema written is_new snapshot outcome types",
    Control: "file rows bytes sha256 totals",
}
IN_COLUMNS = {
    Dimension: {"version", "last_key", "settled_at", "latest", "snapshots"},
    Reference: {"table_name", "column_name", "dimension"},
    Aggregate: {"table_name", "base"},
}


@pytest.mark.parametrize("record", KEYS, ids=lambda record: record.__name__)
def test_each_record_has_its_keys_and_loses_no_field(record):
    assert sorted(keys_of(record).values()) == sorted(KEYS[record].split())
    assert {field.name for field in fields(record)} - keys_of(record).keys() == IN_COLUMNS.get(record, set())


def test_a_field_is_stored_under_its_key_and_not_its_name():
    @dataclass
    class Record:
        table: str
        row_count: Annotated[int, Key("rows")]
        added_later: Annotated[int, Key("later")] = 7

    assert to_json(Record("t", 3, 4)) == {"rows": 3, "later": 4}
    assert from_json(Record, {"rows": 3}, table="t") == Record("t", 3, 7)


def test_a_tables_owner_is_stored_as_the_first_release_stored_it(duck):
    duck.run("CREATE TABLE Orders AS SELECT 1 AS Id")
    dw.load(duck.table("Orders"), duck.table("of_table"), key="id")
    dw.load(duck.dw.query("SELECT 1 AS id"), duck.table("of_query"))
    dw.load(duck.table("Orders").to_arrow(), duck.table("of_frame"))
    owners = {
        table: json.loads(owner) for table, owner in duck.rows("SELECT table_name, description FROM dw_watermarks")
    }
    assert {table: (owner["rows"], owner["places"][1:]) for table, owner in owners.items()} == {
        "of_table": ("the table main.Orders", ["the warehouse"]),
        "of_query": ("the query 611f76bb5b4ae387 (schema main)", ["the warehouse"]),
        "of_frame": ("a file or frame", []),
    }


def test_locks_keep_the_names_by_which_earlier_releases_take_them():
    assert {name: value for name, value in vars(lock_names).items() if name.isupper()} == {
        "LEDGER": "the ledger",
        "NIGHTLY_RUN": "the nightly run",
        "DISTRIBUTION": "the distribution",
        "RESTORE": "the restore",
        "TRINO_COMMIT": "the commit",
    }
    assert lock_names.table("t") == "table t"
    assert lock_names.part_of_table("members", "s.T") == "the members of s.t"
    assert lock_names.schema("s") == "the schema s"
    assert lock_names.drop_folder("in") == "the drop folder in"
    assert lock_names.audit_layer("t") == "the audit layer of t"
    assert lock_names.live_run("r") == "the life of run r"
    assert lock_names.trino_scratch("o") == "scratch o"
