"""Pure JAX environments, their wrappers and the registry. Imports no torch."""
