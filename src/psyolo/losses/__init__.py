"""Label assignment and the training loss."""
