"""Finds the elementwise tensors that 8 bits cannot hold: from the dataflow, and by measurement."""
