"""WGS 84 positions, as [..., 2] arrays of longitude and latitude in degrees, and local offsets in meters."""

import numpy as np

_SEMI_MAJOR_AXIS, _ECCENTRICITY_SQUARED = 6_378_137.0, 6.69437999014e-3


def wrap_longitudes(longitudes: np.ndarray) -> np.ndarray:
    """Return the equivalent `longitudes` from -180 to 180."""
    return (longitudes + 180) % 360 - 180


def convert_to_offsets(positions: np.ndarray, origin: np.ndarray) -> np.ndarray:
    """Return the meters east and north [..., 2] of `positions` from the nearby position `origin`."""
    differences = positions - origin
    differences[..., 0] = wrap_longitudes(differences[..., 0])
    return differences * _compute_meters_per_degree(origin[1])


def convert_to_positions(offsets: np.ndarray, origin: np.ndarray) -> np.ndarray:
    """Invert `convert_to_offsets`. Longitudes are not wrapped."""
    return origin + offsets / _compute_meters_per_degree(origin[1])


def convert_to_cartesian(positions: np.ndarray) -> np.ndarray:
    """Return points [..., 3] on an Earth-sized sphere, for neighbor searches across the antimeridian."""
    longitudes, latitudes = np.moveaxis(np.radians(positions), -1, 0)
    radii = np.cos(latitudes)
    directions = [radii * np.cos(longitudes), radii * np.sin(longitudes), np.sin(latitudes)]
    return _SEMI_MAJOR_AXIS * np.stack(directions, -1)


def _compute_meters_per_degree(latitude: float) -> np.ndarray:
    """Return the length of one degree of longitude and of latitude, from the ellipsoid's curvature."""
    curvature_term = 1 - _ECCENTRICITY_SQUARED * np.sin(np.radians(latitude)) ** 2
    factors = np.array([np.cos(np.radians(latitude)), (1 - _ECCENTRICITY_SQUARED) / curvature_term])
    return np.radians(factors * _SEMI_MAJOR_AXIS / np.sqrt(curvature_term))
