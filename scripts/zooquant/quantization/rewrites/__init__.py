"""Rewrites that keep the float function, and add operators or 16-bit tensors where that lowers the noise."""
