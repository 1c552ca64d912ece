"""Screens: what rows are expected to be, and which of them are not."""
