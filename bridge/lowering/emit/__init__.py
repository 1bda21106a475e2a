"""The JAX half of the lowering: replaying a recorded graph on JAX arrays."""
