"""Rows that go to no workspace need attention, until the user says that they are meant to."""

import pytest
import yaml

import dwtools as dw
from tests.distribution.test_distribute import ids, visits
from tests.support.helpers import dwtools


def test_until_each_client_is_listed(db, duck):
    visits(db, (1, "a"), (2, "west"), (3, "west"), (4, None), (5, "7"))
    places = {duck.dw: "a"}
    result = dw.distribute(db.dw, places, unserved=7)
    status = dw.distribution_status(db.dw, places, unserved=7)
    assert (result.ok, status.ok, ids(duck, "out_visits")) == (False, False, [1])
    assert result.attention == status.attention
    assert "2 rows of 1 client without a workspace ('west')" in result.attention[0]
    assert "1 row whose x__client_id is NULL" in result.attention[1]
    assert dw.distribute(db.dw, places, unserved=[7, "west", None]).ok
    assert dw.distribution_status(db.dw, places, unserved=True).ok


@pytest.mark.thorough
def test_it_recurs_when_no_row_is_read_but_not_for_a_workspace_of_some_datasets(duck):
    visits(duck, (1, "a", "x", 9), (2, "b"), (3, "west"))
    visits(duck, (1, "b"), name="out_bills")
    places = {"a.": "a", "b.": {"client": "b", "datasets": ["out_bills"]}}
    for _ in range(2):
        (text,) = dw.distribute(duck.dw, places, verify=False).attention
        assert "('west')" in text


@pytest.mark.thorough
def test_a_table_whose_dataset_is_gone_needs_attention_until_it_goes_too(duck):
    for name in ("out_visits", "out_bills", "more_claims"):
        visits(duck, (1, "a"), name=name)
    places = {"a.": "a"}
    assert dw.distribute(duck.dw, places, prefix="more_").ok
    assert dw.distribute(duck.dw, places).ok
    duck.run("DROP TABLE main.out_bills")
    for result in (dw.distribute(duck.dw, places), dw.distribution_status(duck.dw, places)):
        assert not result.ok
        assert result.attention[0].startswith("out_bills is no longer a dataset")
    duck.run("DROP TABLE a.out_bills")
    assert dw.distribute(duck.dw, places).ok


@pytest.mark.thorough
def test_the_run_exits_with_1(duck, write):
    visits(duck, (1, "a"), (2, "west"), (3, None))
    settings = f"warehouse: {duck.url.database}\nworkspaces: {{a.: a}}\n"
    write("params/distribute.yml", settings)
    done = dwtools("run", "distribute")
    assert done.returncode == 1
    assert "('west')" in done.stdout + done.stderr
    write("params/distribute.yml", settings + "unserved: [west, null]\n")
    assert dwtools("run", "distribute").returncode == 0


def test_an_id_that_yaml_read_as_a_number_gets_no_other_clients_rows(duck):
    visits(duck, (1, "010"), (2, "8"))
    with pytest.raises(dw.ConfigError, match="Put the id in quotes"):
        dw.distribute(duck.dw, yaml.safe_load("a.: 010"))  # as plain papermill reads it
    assert duck.value("SELECT count(*) FROM information_schema.tables WHERE table_schema = 'a'") == 0
    assert dw.distribute(duck.dw, {"a.": "010", "b.": 8}).ok
    assert (ids(duck, "a.out_visits"), ids(duck, "b.out_visits")) == ([1], [2])
