"""Running the float and the integer model over samples, and measuring the difference."""
