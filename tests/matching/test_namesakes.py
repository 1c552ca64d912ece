"""A parent and a child of one name and address are not merged for want of a birth date."""

import pytest

import dwtools as dw
from tests.matching.test_dedupe import doubtful, groups, table


@pytest.mark.thorough
def test_without_a_column_of_birth_dates_they_go_to_review():
    rows = table(
        "name address email",
        "kin1|John Hale|1 Oak Way|",
        "kin2|John Hale|1 Oak Way|",
        "copy1|Ruth Dane|8 Kiln Row|ruth.dane@x.org",
        "copy2|Ruth Dane|8 Kiln Row|ruth.dane@x.org",
        "other|Max Wolf|6 Fir Walk|max@y.org",
    )
    result = dw.dedupe(rows, key="id")
    assert groups(result) == ["copy1 copy2"]
    assert "parent and child" in doubtful(result)["kin1 kin2"]
    assert not result.ok
    assert groups(dw.dedupe(rows, key="id", exact=["name", "address"])) == ["copy1 copy2", "kin1 kin2"]
