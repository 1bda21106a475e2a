"""Pictures of other packages' envs. None needs a display, OpenGL or one of matplotlib's backends."""
