"""The experiment config, its presets, and custom config files."""
