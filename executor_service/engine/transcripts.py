from collections.abc import Iterator

from executor_service.engine.folders import RunFolders
from executor_service.processes import transcripts
from runtally_api.executor.v1.executor_pb2 import ReadLogsResponse


def read_transcripts(folders: RunFolders, node_id: str) -> Iterator[ReadLogsResponse]:
    return transcripts.read_transcripts(folders.root, node_id)
