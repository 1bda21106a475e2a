"""Objects that work both in plain torch and inside a jitted function."""
