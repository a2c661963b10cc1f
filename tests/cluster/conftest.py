import os

import pytest


@pytest.fixture(autouse=True)
def isolated():
    """These start servers on their usual ports, add network links and mount over /etc/hosts."""
    if not os.environ.get("TEST_CLUSTER_IS_ISOLATED"):
        pytest.fail("start these with tests/cluster/run, which gives them namespaces of their own")
