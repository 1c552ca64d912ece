# Parameters of notebooks/compare.ipynb. These two files differ, so the run exits with 1.
old: params/example/customers.csv
new: params/example/customers_later.csv
key: customer_id
export: reports/differences.xlsx
