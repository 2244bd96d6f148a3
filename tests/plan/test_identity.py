"""Users' states and profiles hold these digests. Never regenerate the file."""

import json
from pathlib import Path

import pytest

from gpupipe.plan import identity
from tests.pictures import planned
from tests.plan.released_pipelines import pipelines

RELEASED = json.loads(Path(__file__).with_name("identities_version_1.json").read_text())
PIPELINES = pipelines()


@pytest.mark.parametrize("name", RELEASED)
def test_a_pipeline_is_known_as_the_first_release_knew_it(name):
    plan = planned(PIPELINES[name])
    profiles = [identity.of_profile(plan.recipe, bare) for bare in (False, True)]
    state = "".join(identity.of_state(plan).values())
    assert [state, *profiles] == RELEASED[name][:3]  # the fourth named a cache, which is made anew
