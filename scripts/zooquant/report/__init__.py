"""Every model's results as one set of tables."""
