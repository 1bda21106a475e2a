"""Other packages' environments as `Env`s. Each package is imported only when one of its envs is asked for."""
