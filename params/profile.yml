# Parameters of notebooks/profile.ipynb.
source: params/example/invoices.csv
