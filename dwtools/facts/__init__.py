"""Facts, the tables that are worked out from them, and the bridges that they point to."""
