"""Classic control, and the grid world Doors."""
