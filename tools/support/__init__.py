"""Code that the scripts share. The `baseline_*` modules run in the environments of `make peers`."""
