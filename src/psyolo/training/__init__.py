"""The training step, the epoch loop, and the assembly of a run."""
