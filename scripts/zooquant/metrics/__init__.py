"""Comparisons of tensors, and task scores."""
