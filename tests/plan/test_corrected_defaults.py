"""A state that was saved under an old default restores once its upgrade step is followed."""

import json
from pathlib import Path

import pytest

from tests.plan.corrected_pipelines import STEPS, loader

SAVED = json.loads(Path(__file__).with_name("states_before_corrections.json").read_text())


@pytest.mark.filterwarnings("ignore::gpupipe.errors.PipelineWarning")
@pytest.mark.parametrize("name", STEPS)
def test_the_refusal_names_the_step(name, tmp_path):
    (step, words), saved = STEPS[name], SAVED[name]
    if step:
        with pytest.raises(ValueError, match=f"an earlier release.*{words}"):
            loader(name, tmp_path).restore(saved["state"])
    upgraded = loader(name, tmp_path, **step)
    upgraded.restore(saved["state"])
    assert next(iter(upgraded))["index"].numpy().tolist() == saved["next"]
