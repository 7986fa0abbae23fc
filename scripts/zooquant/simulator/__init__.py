"""A graph and its table, lowered to a flat integer program."""
