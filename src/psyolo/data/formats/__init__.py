"""One DatasetReader per annotation format. `discovery.open_dataset` selects the reader for a path."""
