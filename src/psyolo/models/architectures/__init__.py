"""Complete detection models."""
