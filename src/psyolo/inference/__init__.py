"""Inference: from a model argument and images to detections and result files."""
