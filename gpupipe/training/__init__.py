"""Loaders in training code: Keras, Estimator and tf.distribute."""
