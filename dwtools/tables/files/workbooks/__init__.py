"""Workbooks, and what they say of their cells beside their values."""
