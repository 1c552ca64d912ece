"""Executing a notebook through papermill, and writing its report."""
