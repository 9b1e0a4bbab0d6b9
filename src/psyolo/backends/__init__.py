"""Model runtimes and export formats."""
