"""A reflection client that sends exactly the given request. The one in grpcio-reflection caches and rewrites them."""

from google.protobuf.descriptor_pb2 import FileDescriptorProto
from grpc_reflection.v1alpha.reflection_pb2 import ServerReflectionRequest
from grpc_reflection.v1alpha.reflection_pb2_grpc import ServerReflectionStub


def query_reflection(channel, **fields):
    requests = iter([ServerReflectionRequest(**fields)])
    [response] = ServerReflectionStub(channel).ServerReflectionInfo(requests, timeout=30)
    return response


def fetch_files(channel, **fields):
    response = query_reflection(channel, **fields)
    assert not response.HasField("error_response"), response
    return list(map(FileDescriptorProto.FromString, response.file_descriptor_response.file_descriptor_proto))
