"""Three editions of one company's database become one."""

import csv
import sqlite3
from collections import Counter
from contextlib import closing
from decimal import Decimal

import openpyxl
import pytest

import dwtools as dw

TABLES = ("customers", "orders", "order_details", "products", "shippers")
ORDERS = """SELECT o.dw_source, o.dw_source_key, c.company_name, o.customer_id FROM orders o
    LEFT JOIN customers c ON c.customer_id = o.customer_id"""


def rows_in(path):
    with path.open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


@pytest.mark.thorough
def test_from_a_draft_to_one_schema(shared, new_db):
    folder, db = shared / "northwind", new_db("postgresql")
    export, access = folder / "postgres-export", folder / "access2010-export"
    sources = {"classic": folder / "sqlite/northwind.db", "export": export, "access": access}
    book = openpyxl.load_workbook(dw.draft_mapping(sources, "draft.xlsx"))
    drafted = {tuple(row[:3]): (*row[3:5], *row[6:8]) for row in book.active.values}
    assert drafted["access", "customers", "company"] == ("customers", "company_name", None, None)
    assert drafted["access", "customers", "country_region"] == ("customers", "country", None, None)
    assert drafted["access", "orders", "customer_id"] == ("orders", "customer_id", None, "customers")
    assert drafted["export", "order_details", "order_id, product_id"] == ("order_details", "order_detail_id", "x", None)
    assert "Alfreds" not in str(list(book.active.values))

    for row in book.active.iter_rows(min_row=2):  # what an expert would do
        if row[3].value not in TABLES or row[7].value not in (None, *TABLES):
            row[4].value = row[6].value = row[7].value = None
        elif row[2].value == "shipping_fee":
            row[4].value = "freight"
    book.save("mapping.xlsx")
    result = dw.consolidate("mapping.xlsx", db.dw, sources=sources, dedupe="customers")
    assert not result.ok and str(result).endswith(" inserted, 1 pair to review")  # the two junk customers
    assert (result.tables["customers_records"].rows, result.tables["customers"].rows) == (93 + 91 + 29, 93 + 29)

    with closing(sqlite3.connect(f"file:{sources['classic']}?mode=ro", uri=True)) as classic:
        buyers = {("classic", str(n)): who for n, who in classic.execute("SELECT OrderID, CustomerID FROM Orders")}
        sold = Counter(classic=classic.execute('SELECT sum(Quantity) FROM "Order Details"').fetchone()[0])
    buyers |= {("export", row["order_id"]): row["customer_id"] for row in rows_in(export / "orders.csv")}
    buyers |= {("access", row["id"]): row["customer_id"] for row in rows_in(access / "orders.csv")}
    for name in ("export", "access"):
        sold[name] = sum(Decimal(row["quantity"]) for row in rows_in(sources[name] / "order_details.csv"))
    orders = db.rows(ORDERS)
    assert len(orders) == len(buyers) == 830 + 830 + 48 and all(name for _, _, name, _ in orders)
    pairs = {(buyers[source, key], customer) for source, key, _, customer in orders}
    assert len(pairs) == len({code for code, _ in pairs}) == len({customer for _, customer in pairs})
    assert sold == dict(
        db.rows("""SELECT d.dw_source, sum(quantity) FROM order_details d
            JOIN orders o ON (o.order_id, o.dw_source) = (d.order_id, d.dw_source)
            JOIN products p ON (p.product_id, p.dw_source) = (d.product_id, d.dw_source) GROUP BY 1""")
    )
