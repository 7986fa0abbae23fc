"""Reverse-mode differentiation of the IR: the effect of an error in any tensor on the outputs."""
