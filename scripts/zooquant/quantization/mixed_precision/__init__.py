"""The search for tensors that need more than 8 bits."""
