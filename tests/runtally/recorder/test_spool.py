import resource

import pytest

from runtally.recorder.spool import Spool
from runtally_api.accounting.v1.events_pb2 import Event
from service_kit.errors import Unavailable


def test_a_commit_that_the_disk_refuses_leaves_the_spool_usable_by_all(tmp_path):
    ours, theirs = Spool(tmp_path / "spool.db", "here"), Spool(tmp_path / "spool.db", "here")
    ours.append("a", [Event(sequence=1)])
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        with pytest.raises(Unavailable, match="disk may be full"):
            ours.append("a", [Event(sequence=2, node_id="x" * 500_000)])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    theirs.append("b", [Event(sequence=1)])
    ours.append("a", [Event(sequence=2, node_id="n")])
    assert theirs.backlog() == ["a", "b"]
    assert [event.node_id for event in theirs.oldest("a", 0).events] == ["", "n"]
    ours.close()
    theirs.close()
