"""Statistics, figures and benchmarks of datasets and trained models."""
