"""Programs for a GPU, exported where there is TensorFlow and run where there is only JAX."""
