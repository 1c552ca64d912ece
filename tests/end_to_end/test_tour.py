"""The tour runs, and shows what its prose says."""

import ast
from decimal import Decimal
from pathlib import Path

import nbformat
import pytest

import dwtools as dw
from tests.support.helpers import ROOT, counts


@pytest.mark.thorough
def test_the_tour_shows_what_it_says():
    names, shown = {}, []
    for cell in nbformat.read(ROOT / "notebooks/tour.ipynb", 4).cells:
        if cell.cell_type == "code":
            *steps, last = ast.parse(cell.source).body
            exec(ast.unparse(ast.Module(steps, [])), names)
            shown.append(eval(ast.unparse(last), names))
            assert shown[-1]._repr_html_()
    file, profile, diff, rest, first, held, mended, timeline, february, _, blind, found, equal = shown

    row = file.to_arrow().to_pylist()[0]
    assert (row["zip"][0], type(row["charge"])) == ("0", Decimal)
    assert (profile.keys[0], [alert.column for alert in profile.alerts]) == (("id",), ["site"])
    assert "rounded" in diff.columns["charge"].explanation
    assert (diff.columns["site"].changed, "whitespace" in diff.columns["site"].explanation) == (3, True)
    assert list(rest.keys()) == [{"change": "removed", "key": {"id": 42}}]
    assert counts(first) == {"inserted": 300}
    assert (counts(held), held.ok) == ({"inserted": 1, "updated": 1, "suspended": 1}, False)
    assert held.first_held[0].place == "id = 302, news.csv line 4"
    assert (counts(mended), mended.ok) == ({"inserted": 1, "unchanged": 2}, True)
    with pytest.raises(dw.HaltError, match="missing="):
        dw.load(names["news"], names["warehouse"].table("visits"), key="id")
    assert timeline.rows.to_arrow()["city"].to_pylist() == ["Boston", "Quincy", "Salem"]
    assert sorted(february.to_arrow()["city"].to_pylist()) == ["Lynn", "Quincy"]
    assert counts(blind).keys() <= {"unchanged"}
    assert (found.found.changed, found.found.removed, equal.ok) == (1, 1, True)
    assert list(Path().iterdir()) == []
    names["billing"].close()
    names["scratch"].cleanup()
