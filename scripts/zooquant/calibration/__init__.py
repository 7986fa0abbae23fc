"""Activation statistics, and the ranges that follow from them."""
