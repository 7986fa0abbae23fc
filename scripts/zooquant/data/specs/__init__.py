"""Android's NNAPI test specification language. One file contains models, input data and expected outputs."""
