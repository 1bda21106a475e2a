"""Makes a graph of one call of a function, and binds it to the tensors that the call used."""
