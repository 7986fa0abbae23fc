"""What the Snakefile and its scripts share: paths, fingerprints and job logs."""
