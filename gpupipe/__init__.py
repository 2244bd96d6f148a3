"""Fast image input pipelines for TensorFlow."""
