"""Screens: what good rows look like, and which rows do not."""
