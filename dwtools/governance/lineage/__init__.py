"""Where each column of a plan comes from, and what it feeds."""
