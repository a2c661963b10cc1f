"""Each sample race is found and replays, and its mended twin gives nothing. `.ci/run` runs this file."""

import pytest

from tests.explore.programs import HUNG, RACES, explore, replay, said

# The others are for the benchmark: they need a library, or many schedules.
NAMES = [
    "call_into_stopping_loop",
    "child_answers_early",
    "close_under_accept",
    "fork_while_held",
    "hang_beside_heartbeat",
    "loop_not_woken",
    "poll_for_lost_count",
    "replicas_pass_each_other",
    "spin_on_cleared_flag",
]


@pytest.mark.parametrize("name", NAMES)
def test_a_race_is_found_and_its_fix_is_cleared(tmp_path, name):
    source = (RACES / f"{name}.py").read_text()
    mended = explore(tmp_path, source, arguments=["--fixed"], runs=40)
    assert (mended.returncode, mended.reports) == (0, []), said(mended)
    found = explore(tmp_path, source)
    assert (found.returncode, len(found.reports)) == (HUNG, 1), said(found)
    assert replay(tmp_path, source).returncode == HUNG
