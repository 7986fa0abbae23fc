"""The typed model table. The Snakefile imports it, so it needs neither numpy nor onnx."""
