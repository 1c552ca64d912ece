"""Held rows: those that cannot load wait in `dw_suspended`, and are tried again."""
