"""Server reflection that includes the contract's comments, which generated code leaves out."""

from collections.abc import AsyncIterator, Sequence
from functools import cache
from importlib.resources import files
from typing import Any

import grpc
from google.protobuf.descriptor_pb2 import FileDescriptorProto, FileDescriptorSet, SourceCodeInfo
from grpc_reflection.v1alpha import reflection, reflection_pb2_grpc


def add_reflection(server: grpc.aio.Server, names: Sequence[str]) -> None:
    add: Any = reflection_pb2_grpc.add_ServerReflectionServicer_to_server  # It has no types.
    add(_CommentedReflection([*names, reflection.SERVICE_NAME]), server)


class _CommentedReflection:
    def __init__(self, names: Sequence[str]) -> None:
        self._plain: Any = reflection.aio.ReflectionServicer(names)

    async def ServerReflectionInfo(self, requests: Any, context: Any) -> AsyncIterator[Any]:
        async for response in self._plain.ServerReflectionInfo(requests, context):
            described = response.file_descriptor_response.file_descriptor_proto
            for index, raw in enumerate(described):
                file = FileDescriptorProto.FromString(raw)
                if comments := _comments().get(file.name):
                    file.source_code_info.CopyFrom(comments)
                    described[index] = file.SerializeToString()
            yield response


@cache
def _comments() -> dict[str, SourceCodeInfo]:
    raw = files("runtally_api").joinpath("descriptors.binpb").read_bytes()
    return {file.name: file.source_code_info for file in FileDescriptorSet.FromString(raw).file}
