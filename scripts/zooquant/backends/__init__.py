"""One directory per back end: its target files, lowering rules, kernels, writers and verification."""
