"""Devices, files, configs and other infrastructure."""
