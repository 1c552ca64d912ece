"""JSON and XML, whose records name their own fields."""
