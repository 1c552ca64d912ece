"""Aggregates and cubes: tables of measures by group, kept equal to their base."""
