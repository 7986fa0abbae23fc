"""Statistics of one tensor, accumulated batch by batch."""
