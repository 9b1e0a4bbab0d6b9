"""Box geometry and other operations on tensors and arrays."""
