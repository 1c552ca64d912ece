"""How each table of a run fared, and the verdict on the whole run."""
