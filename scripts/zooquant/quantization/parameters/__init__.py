"""Scales, zero points and integer constants for given ranges."""
