"""Geometric, color and albumentations transforms."""
