"""Server reflection on both servers. test_processes.py covers the health port."""

from pathlib import Path

import grpc
import pytest

from tests.support.reflection import fetch_files, query_reflection

FILENAME_BY_SYMBOL = {
    "splitserve.v1.GenerationService": "splitserve/v1/service.proto",
    "splitserve.v1.GenerationService.Generate": "splitserve/v1/service.proto",
    "splitserve.v1.ContextService.Prefill": "splitserve/v1/service.proto",
    "splitserve.v1.KvTransferService.Transfer": "splitserve/v1/transfer.proto",
    "splitserve.v1.Request": "splitserve/v1/request.proto",
    "splitserve.v1.Request.max_tokens": "splitserve/v1/request.proto",
    "splitserve.v1.Beam.matched_stop": "splitserve/v1/result.proto",
    "splitserve.v1.FinishReason": "splitserve/v1/result.proto",
    "splitserve.v1.FINISH_REASON_LENGTH": "splitserve/v1/result.proto",
    "splitserve.v1.FinishReason.FINISH_REASON_LENGTH": "splitserve/v1/result.proto",
    "grpc.health.v1.Health.Check": "grpc_health/v1/health.proto",
    "grpc.health.v1.HealthCheckResponse.SERVING": "grpc_health/v1/health.proto",
    "grpc.reflection.v1alpha.ServerReflection.ServerReflectionInfo": "grpc_reflection/v1alpha/reflection.proto",
}


@pytest.fixture(params=["context", "generation"])
def channel(request):
    with grpc.insecure_channel(request.getfixturevalue(request.param).address) as channel:
        yield channel


def test_every_kind_of_symbol_resolves_to_its_file_with_json_names(channel):
    for symbol, expected_filename in FILENAME_BY_SYMBOL.items():
        files = fetch_files(channel, file_containing_symbol=symbol)
        assert files[0].name == expected_filename
        assert {name for file in files for name in file.dependency} <= {file.name for file in files}
        assert all(field.json_name for file in files for message in file.message_type for field in message.field)


def test_descriptors_have_the_comments_of_the_proto_files(channel):
    for path in Path("protos/splitserve/v1").glob("*.proto"):
        [file, *_] = fetch_files(channel, file_by_filename=str(path.relative_to("protos")))
        comments = [location.leading_comments for location in file.source_code_info.location]
        comment_lines = [line for comment in comments for line in comment.splitlines()]
        assert comment_lines and all(line.strip() in path.read_text() for line in comment_lines)


def test_unknown_names_and_empty_requests_get_error_responses(channel):
    message_name = "splitserve.v1.Request"
    for fields, expected_status in [
        ({"file_containing_symbol": "splitserve.v1.GenerationService.Missing"}, grpc.StatusCode.NOT_FOUND),
        ({"file_by_filename": "missing.proto"}, grpc.StatusCode.NOT_FOUND),
        ({"file_containing_extension": {"containing_type": message_name}}, grpc.StatusCode.NOT_FOUND),
        ({"all_extension_numbers_of_type": "splitserve.v1.Missing"}, grpc.StatusCode.NOT_FOUND),
        ({}, grpc.StatusCode.INVALID_ARGUMENT),
    ]:
        assert query_reflection(channel, **fields).error_response.error_code == expected_status.value[0]
    extensions = query_reflection(channel, all_extension_numbers_of_type=message_name).all_extension_numbers_response
    assert (extensions.base_type_name, extensions.extension_number) == (message_name, [])
