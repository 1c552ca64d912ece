# Parameters of notebooks/star.ipynb.
dimension_source: params/example/customers.csv
effective: since
fact_source: params/example/sales.csv
at: sold_on
