"""Finding the rows that stand for one entity, and the record that survives them."""
