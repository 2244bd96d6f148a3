"""A script may end while its loaders are still reading ahead."""

import subprocess
import sys

import pytest

SCRIPT = """
import time
import numpy as np, tensorflow as tf, gpupipe as gp

def slow(image):
    time.sleep(0.1)  # so that tf.data's threads are in here when the script ends
    return image

def mapped(sample):
    image = tf.numpy_function(slow, [sample["image"]], tf.uint8)
    return {**sample, "image": tf.ensure_shape(image, [8, 8, 3])}

pipeline = gp.from_arrays(np.zeros((900, 8, 8, 3), np.uint8), np.arange(900) % 3).map(mapped)
loader = pipeline.batch(2).options(prefetch=400, engine="graph").build()
strategy = tf.distribute.MirroredStrategy(["CPU:0"])
unfinished = [
    iter(loader),
    iter(loader.host_dataset()),
    iter(loader.dataset().prefetch(400)),
    iter(strategy.distribute_datasets_from_function(gp.input_fn(loader))),
]
print(len([next(each) for each in unfinished]))
"""


@pytest.mark.slow
def test_a_script_ends_with_unfinished_iterators(tmp_path):
    (script := tmp_path / "script.py").write_text(SCRIPT)
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stdout) == (0, "4\n"), done.stderr
    assert "Traceback" not in done.stderr
