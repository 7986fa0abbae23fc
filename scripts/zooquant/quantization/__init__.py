"""Scales and integer weights for a target."""
