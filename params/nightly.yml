# Parameters of notebooks/nightly.ipynb.
plan: params/plan.yml
