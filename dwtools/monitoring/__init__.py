"""What `dw.status` makes of the ledgers: history, freshness, a timeline, and what is unusual."""
