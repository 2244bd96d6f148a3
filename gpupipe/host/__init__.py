"""The tf.data half of a loader. `stages/__init__.py` lists what happens to a sample.

`datasets` runs that list epoch after epoch, `ending` makes its batches ready to cross, and `route`
carries them to the device. `built` is all that `build()` makes, and `cursor` is a position in it.
"""
