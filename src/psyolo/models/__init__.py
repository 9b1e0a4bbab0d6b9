"""Detection models and their components. `build.build_model` constructs one from a ModelConfig."""
