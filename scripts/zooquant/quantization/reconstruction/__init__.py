"""Layer-wise reconstruction: regression, error-compensated rounding and bias correction."""
