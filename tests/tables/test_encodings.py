"""Files that do not name their encoding."""

import pytest

import dwtools as dw


def first_row(path, **options):
    return ",".join(dw.read(path, **options).to_arrow().to_pylist()[0].values())


@pytest.mark.parametrize(
    ("encoding", "row"), [("cp1251", "Иванов,Москва"), ("cp1253", "Παπαδόπουλος,Αθήνα"), ("cp932", "山田 太郎,東京")]
)
def test_cyrillic_greek_and_japanese_are_read_unasked(write, encoding, row):
    assert first_row(write("a.csv", f"name,city\n{row}\n".encode(encoding))) == row


@pytest.mark.parametrize(("encoding", "row"), [("cp1250", "Małgorzata Dąbrowska,Wrocław"), ("koi8-r", "Иванов,Москва")])
def test_another_code_page_is_refused_until_it_is_named(write, encoding, row):
    path = write("a.csv", f"name,city\n{row}\n".encode(encoding))
    with pytest.raises(dw.DataError, match=f"as in encoding='{encoding}'"):
        first_row(path)
    assert first_row(path, encoding=encoding) == row


@pytest.mark.parametrize(
    "row",
    [
        *("MÜLLER,JÜRGEN", "GONÇALVES,JOÃO", "Muñoz,Inés", "Guðrún Þórsdóttir,Ísafjörður"),
        *("5 µg,±0.5", "§ 12,25°C", "ÅÄÖ,m³", "••••1234,a¦b"),
    ],
)
def test_western_text_is_not_taken_for_another_code_page(write, row):
    assert first_row(write("a.csv", f"a,b\n{row}\n".encode("cp1252"))) == row


@pytest.mark.parametrize("between", [0, 70_000])
def test_utf8_is_not_garbled_beside_a_line_with_more_accents_in_another_encoding(write, between):
    content = "id,name\n1,Renée Côté\n".encode("cp1252") + b"2,plain text here\n" * between + "3,José\n".encode()
    with pytest.raises(dw.DataError, match="line 2: this is not utf-8"):
        dw.read(write("a.csv", content)).count()
