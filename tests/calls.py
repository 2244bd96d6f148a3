"""Counting calls into TensorFlow, from any thread."""

import contextlib
import threading

from tensorflow.python import pywrap_tfe


@contextlib.contextmanager
def counted(names=None):
    """Gives a list, to which each eager op or function adds its name."""
    names = [] if names is None else names
    real = {n: getattr(pywrap_tfe, n) for n in ("TFE_Py_Execute", "TFE_Py_FastPathExecute")}

    def counting(name, place):
        def call(*arguments):
            # tf.data's own threads call back into Python, which is no call by a loader.
            if not isinstance(threading.current_thread(), threading._DummyThread):
                names.append(str(arguments[place]))
            return real[name](*arguments)

        return call

    pywrap_tfe.TFE_Py_Execute = counting("TFE_Py_Execute", 2)
    pywrap_tfe.TFE_Py_FastPathExecute = counting("TFE_Py_FastPathExecute", 1)
    try:
        yield names
    finally:
        vars(pywrap_tfe).update(real)
