"""Box drawing, plots and image grids."""
