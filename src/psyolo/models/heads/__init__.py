"""Heads: neck features to (box regression, class logits) per level. Importing the package registers them."""

from psyolo.models.heads import gscd, plus, yolo11  # noqa: F401
from psyolo.models.heads.layers import ClassLayer, DistanceLayer

__all__ = ["ClassLayer", "DistanceLayer"]
