# Parameters of notebooks/monitor.ipynb.
plan: params/plan.yml
runs: 30
