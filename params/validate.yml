# Parameters of notebooks/validate.ipynb.
source: params/example/invoices.csv
suite:
  - {type: expect_column_values_to_be_unique, column: cp__invoice_id}
  - {type: expect_column_values_to_not_be_null, column: customer}
  - {type: expect_column_values_to_be_between, column: price, min_value: 0}
  - {type: sql, id: dated, condition: "x__timestamp >= DATE '2000-01-01'", severity: warning}
