"""Child tables, and sensitive fields within lists."""

import json

import pytest

import dwtools as dw


def patient(id, day, *phones):
    return json.dumps({"id": id, "meta": {"lastUpdated": day}, "telecom": [{"value": each} for each in phones]}) + "\n"


def rows(table):
    return [tuple(row.values()) for row in table.to_arrow().to_pylist()]


def test_a_bulk_export_keeps_its_child_table_equal_to_the_parents(main_db, write):
    def night(name, text):
        write(f"in/{name}.ndjson", text)
        dw.load("in/", main_db.table("p"), key="id", cursor="meta.lastUpdated", missing="keep")
        assert dw.load(main_db.table("p"), main_db.table("c"), key="id", unnest="telecom").ok
        return sorted(row[:3] for row in rows(main_db.table("c")))

    first = (
        patient("007", "2025-01-01", "11", "12") + patient("b", "2025-01-01", "21", "22") + patient("c", "2025-01-01")
    )
    assert night("1", first) == [("007", 1, "11"), ("007", 2, "12"), ("b", 1, "21"), ("b", 2, "22")]
    after = [("007", 1, "12"), ("b", 1, "21"), ("b", 2, "22")]
    assert night("2", patient("007", "2025-01-03", "12")) == after
    assert night("3", patient("007", "2025-01-02", "11", "12", "13")) == after  # it is late
    assert dw.reconcile(main_db.table("p"), main_db.table("c")).ok


def test_lists_within_objects_and_lists_and_single_items(write):
    lines = '{"id": 1, "cost": {"parts": [{"c": 1.50, "g": ["x", "y"]}]}}\n{"id": 2, "cost": {"parts": {"c": 2}}}\n'
    for options in ({}, {"records": "."}):
        parts = dw.read(write("o.ndjson", lines), **options).unnest("cost.parts", key="id")
        assert parts.to_arrow().column_names == ["id", "cost.parts_number", "cost.parts.c", "cost.parts.g"]
        assert [(id, n, str(c)) for id, n, c, _ in rows(parts)] == [(1, 1, "1.50"), (2, 1, "2.00")]
        assert rows(parts.unnest("cost.parts.g")) == [(1, 1, 1, "x"), (1, 1, 2, "y")]
    xml = '<r><p id="1"><t k="h">5</t><t k="w">6</t></p><p id="2"><t k="h">7</t></p><p id="3"/></r>'
    assert rows(dw.read(write("p.xml", xml)).unnest("t", "id")) == [(1, 1, "h", 5), (1, 2, "w", 6), (2, 1, "h", 7)]


def test_only_some_parents_are_refused_and_a_parent_with_two_lists_is_held(write, duck):
    write("p.ndjson", patient("a", "1", "11") + patient("b", "1", "21") + patient("b", "2", "21", "22"))
    with pytest.raises(dw.ConfigError, match="needs all the parents"):
        dw.load("p.ndjson", duck.table("c"), key="id", unnest="telecom", missing="keep")
    loaded = dw.load("p.ndjson", duck.table("c"), key="id", unnest="telecom")
    assert (loaded.inserted, loaded.held) == (1, 2)


def test_a_sensitive_field_within_a_list_is_masked_and_a_hashed_one_halts(write, duck, monkeypatch):
    monkeypatch.setenv("DWTOOLS_HASH_KEY", "k" * 40)
    write("p.json", '[{"id": 1, "ssn": "canary1", "kin": [{"SSN": "canary2"}], "tags": ["shown"]}]')
    page = dw.profile("p.json", sensitive="ssn")._repr_html_()
    assert "canary" not in page and "shown" in page
    dw.load("p.json", duck.table("t"), key="id", sensitive="ssn")
    assert "canary" not in duck.table("t")._repr_html_()
    with pytest.raises(dw.HaltError, match="again, as 'kin'"):
        dw.load("p.json", duck.table("u"), key="id", hashed="ssn")
    write("params/plan.yml", "warehouse: wh.duckdb\nsensitive: [ssn]\ntables: {t: {from: p.json}}\n")
    assert "canary" not in dw.read("p.json")._repr_html_()


def test_a_path_leads_through_every_item_in_any_letter_case(write):
    xml = '<r><p id="1"><n><g>a</g></n><n><g>b</g><g>c</g></n></p><p id="2"><n><g>d</g></n></p></r>'
    lines = '{"id": 1, "n": [{"g": "a"}, {"G": ["b", "c"]}]}\n{"id": 2, "n": {"g": "d"}}\n'
    for table in (dw.read(write("p.xml", xml)), dw.read(write("p.jsonl", lines)), dw.read("p.jsonl", records=".")):
        assert rows(table.unnest("n.g", "id")) == [(1, 1, "a"), (1, 2, "b"), (1, 3, "c"), (2, 1, "d")]
        with pytest.raises(dw.ConfigError, match=r"has a field 'n\.gg'"):
            table.unnest("n.gg", "id").count()


def test_a_hashed_field_in_an_items_own_list_halts(duck, monkeypatch):
    monkeypatch.setenv("DWTOOLS_HASH_KEY", "k" * 40)
    parents = [{"id": 1, "kin": [{"ssn": "1", "old": [{"ssn": "2"}]}]}]
    with pytest.raises(dw.HaltError, match=r"again, as 'kin\.old'"):
        dw.load(parents, duck.table("t"), key="id", unnest="kin", hashed="kin.ssn")


def test_the_parents_key_keeps_its_type(write):
    parents = dw.read(write("p.json", '[{"id": "12", "n": 3, "l": [1]}]'), types={"n": "text"})
    assert rows(parents.unnest("l", ["id", "n"])) == [("12", "3", 1, 1)]
