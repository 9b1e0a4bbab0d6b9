"""Weights, training state and run directories, with their format migrations."""
