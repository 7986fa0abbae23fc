"""Cross-layer equalization and SmoothQuant scaling: per-channel factors that preserve the float function."""
