"""Diagnosing and tuning a `tf.data.Dataset` that the user wrote."""
