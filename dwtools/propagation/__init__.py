"""Writing files in the layout that a receiver demands."""
