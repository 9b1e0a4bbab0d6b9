"""Detections on a map: GeoTIFFs and drone photos as inputs, and GeoJSON as output."""
