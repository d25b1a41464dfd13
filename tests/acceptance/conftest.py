from contextlib import ExitStack

import pytest

from tests.chaos.cluster import open_cluster


@pytest.fixture
def cluster_with(tmp_path, postgres_url, forks):
    """Takes the options of `open_cluster`, and gives a cluster that lasts for the test."""
    with ExitStack() as stack:
        yield lambda *options, **how: stack.enter_context(
            open_cluster(tmp_path, postgres_url, *options, forks=forks, **how)
        )
