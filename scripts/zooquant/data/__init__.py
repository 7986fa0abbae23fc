"""Images, arrays and raw files as input tensors; labels."""
