"""CUDA's libraries as this process finds them. Only `guard` imports TensorFlow."""
