"""The tf.data half: order, read, decode, cache and batch."""
