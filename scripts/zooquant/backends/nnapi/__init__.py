"""Android's NNAPI: the arithmetic of its CPU kernels."""
