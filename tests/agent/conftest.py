import os

import pytest


@pytest.fixture
def environment(tmp_path):
    """As under a watcher that never looks."""
    plain = {name: value for name, value in os.environ.items() if name != "HANGSAFE_WATCH"}
    return {**plain, "HANGSAFE_WATCHER": str(tmp_path / "watcher.lock"), "HANGSAFE_STALL_AFTER": "0.4"}
