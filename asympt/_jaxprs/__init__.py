"""Reading and rewriting JAX's traces, with all that depends on the version of JAX."""
