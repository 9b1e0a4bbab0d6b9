"""Assignment of targets to anchor points."""
