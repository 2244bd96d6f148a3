"""JAX as a consumer of the device stage. Only this folder imports it."""
