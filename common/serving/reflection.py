"""gRPC server reflection.

The servicer of grpcio-reflection reads the default descriptor pool, which does not resolve method or field names and
has neither comments nor json_name. This one serves the descriptor set that scripts/generate_stubs.py writes.
"""

import functools
from collections.abc import AsyncIterator, Iterable, Iterator
from importlib import resources

import grpc
from google.protobuf.descriptor import Descriptor, FileDescriptor
from google.protobuf.descriptor_pb2 import DescriptorProto, FileDescriptorProto, FileDescriptorSet
from google.protobuf.descriptor_pool import DescriptorPool
from grpc_health.v1 import health_pb2
from grpc_health.v1.health import SERVICE_NAME as HEALTH_SERVICE
from grpc_reflection.v1alpha import reflection, reflection_pb2, reflection_pb2_grpc
from grpc_reflection.v1alpha.reflection_pb2 import ServerReflectionRequest, ServerReflectionResponse

from common.errors import quoted
from common.serving.calls import Call


def enable_reflection(server: grpc.aio.Server, service_names: Iterable[str] = ()) -> None:
    """Lists the health and reflection services in addition to `service_names`."""
    servicer = _ReflectionServicer(sorted([*service_names, HEALTH_SERVICE, reflection.SERVICE_NAME]))
    reflection_pb2_grpc.add_ServerReflectionServicer_to_server(servicer, server)  # type: ignore[no-untyped-call]


class _DescriptorIndex:
    def __init__(self, files: Iterable[FileDescriptorProto]) -> None:
        """`files` must be in dependency order."""
        self.pool = DescriptorPool()
        self.filename_by_symbol: dict[str, str] = {}
        self._files = {file.name: file for file in files}
        for file in self._files.values():
            descriptor = self.pool.AddSerializedFile(file.SerializeToString())
            self.filename_by_symbol |= dict.fromkeys(_list_symbols(descriptor), file.name)

    def serialize_with_imports(self, filename: str) -> list[bytes]:
        """The file comes first, as the protocol requires, and then its transitive imports."""
        filenames = [filename]
        for name in filenames:
            filenames += [imported for imported in self._files[name].dependency if imported not in filenames]
        return [self._files[name].SerializeToString() for name in filenames]


@functools.cache
def _load_index() -> _DescriptorIndex:
    descriptor_set = FileDescriptorSet.FromString((resources.files("splitserve.v1") / "descriptors.binpb").read_bytes())
    for library_file in health_pb2.DESCRIPTOR, reflection_pb2.DESCRIPTOR:
        file = descriptor_set.file.add()
        file.MergeFromString(library_file.serialized_pb)
        for message in file.message_type:
            _set_json_names(message, library_file.message_types_by_name[message.name])  # type: ignore[arg-type]
    return _DescriptorIndex(descriptor_set.file)


def _set_json_names(message: DescriptorProto, descriptor: Descriptor) -> None:
    for field in message.field:
        field.json_name = descriptor.fields_by_name[field.name].json_name
    for nested in message.nested_type:
        _set_json_names(nested, descriptor.nested_types_by_name[nested.name])


def _list_symbols(scope: FileDescriptor | Descriptor) -> Iterator[str]:
    """Yields the fully qualified name of everything that is declared in `scope`, recursively."""
    if isinstance(scope, FileDescriptor):
        messages = scope.message_types_by_name
        for service in scope.services_by_name.values():
            yield service.full_name
            yield from (method.full_name for method in service.methods)
    else:
        messages = scope.nested_types_by_name
        yield scope.full_name
        yield from (field.full_name for field in scope.fields)
        yield from (oneof.full_name for oneof in scope.oneofs)
    yield from (extension.full_name for extension in scope.extensions_by_name.values())
    for enum in scope.enum_types_by_name.values():
        yield enum.full_name
        # In protobuf, a value is a sibling of its enum. Go clients name it as a child.
        for prefix in enum.full_name.rpartition(".")[0], enum.full_name:
            yield from (f"{prefix}.{value.name}" for value in enum.values)
    for message in messages.values():
        yield from _list_symbols(message)


class _ReflectionServicer(reflection_pb2_grpc.ServerReflectionServicer):
    def __init__(self, service_names: list[str]) -> None:
        self._service_names = service_names

    async def ServerReflectionInfo(self, requests: AsyncIterator[ServerReflectionRequest], context: Call) -> None:
        async for request in requests:
            response = ServerReflectionResponse(valid_host=request.host, original_request=request)
            try:
                self._fill_response(request, response)
            except KeyError as error:
                _set_error(response, grpc.StatusCode.NOT_FOUND, f"not found: {quoted(str(error.args[0]))}")
            await context.write(response)

    def _fill_response(self, request: ServerReflectionRequest, response: ServerReflectionResponse) -> None:
        """Raises KeyError for an unknown file, symbol or extension."""
        index = _load_index()
        match request.WhichOneof("message_request"):
            case "file_by_filename":
                filename = request.file_by_filename
            case "file_containing_symbol":
                filename = index.filename_by_symbol[request.file_containing_symbol]
            case "file_containing_extension":
                extension = request.file_containing_extension
                message = index.pool.FindMessageTypeByName(extension.containing_type)
                symbol = index.pool.FindExtensionByNumber(message, extension.extension_number).full_name
                filename = index.filename_by_symbol[symbol]
            case "all_extension_numbers_of_type":
                message = index.pool.FindMessageTypeByName(request.all_extension_numbers_of_type)
                numbers = response.all_extension_numbers_response
                numbers.base_type_name = message.full_name
                numbers.extension_number.extend(field.number for field in index.pool.FindAllExtensions(message))
                return
            case "list_services":
                for name in self._service_names:
                    response.list_services_response.service.add(name=name)
                return
            case _:
                _set_error(response, grpc.StatusCode.INVALID_ARGUMENT, "message_request is not set")
                return
        serialized_files = index.serialize_with_imports(filename)
        response.file_descriptor_response.file_descriptor_proto.extend(serialized_files)


def _set_error(response: ServerReflectionResponse, status: grpc.StatusCode, message: str) -> None:
    response.error_response.error_code, response.error_response.error_message = status.value[0], message
