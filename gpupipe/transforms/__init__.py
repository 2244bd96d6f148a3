"""The maths of each transform. Knows nothing of datasets or devices."""
