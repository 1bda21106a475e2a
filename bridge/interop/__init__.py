"""Moving data between torch and JAX, and compiling the programs that read it."""
