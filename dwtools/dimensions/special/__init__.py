"""Dimensions that are not simply the history of a source."""
