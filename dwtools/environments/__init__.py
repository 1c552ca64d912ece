"""Promoting a plan to another environment."""
