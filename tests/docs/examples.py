"""Running the manual's code."""

import re
from pathlib import Path


def blocks_of(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.MULTILINE | re.DOTALL)


def run(code, names):
    """As written, but with one epoch of training and one second of tuning."""
    code = re.sub(r"\b(epochs|budget)=\d+", r"\1=1", code)
    # On disk, because AutoGraph reads the source of the functions that it traces.
    script = Path(f"example_{len([*Path().glob('example_*.py')])}.py").resolve()
    script.write_text(code, "utf-8")
    exec(compile(code, str(script), "exec"), names)
