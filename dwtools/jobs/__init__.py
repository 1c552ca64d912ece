"""Plans, nightly runs, the notebook runner and its reports."""
