"""Compiles protos/ to typed Python stubs and a descriptor set in splitserve/v1/. --check fails if they are stale."""

import os
import sys
import tempfile
from pathlib import Path

from grpc_tools import protoc

ROOT = Path(__file__).resolve().parent.parent
PACKAGE = Path("splitserve/v1")
DESCRIPTOR_SET = "descriptors.binpb"  # for reflection: unlike the stubs, it has comments and json_name


def run_protoc(flags: list[str], sources: list[Path]) -> None:
    if protoc.main(["protoc", f"-I{ROOT / 'protos'}", *flags, *map(str, sources)]):
        sys.exit("protoc failed")


def generate_files(output_directory: Path) -> None:
    os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"  # for the mypy plug-ins
    protos = sorted((ROOT / "protos" / PACKAGE).glob("*.proto"))
    services = [proto for proto in protos if "\nservice " in proto.read_text()]
    for outputs, sources in (("python", "mypy"), protos), (("grpc_python", "mypy_grpc"), services):
        flags = [f"--{output}_out={'quiet:' if 'mypy' in output else ''}{output_directory}" for output in outputs]
        run_protoc(flags, sources)
    descriptor_path = output_directory / PACKAGE / DESCRIPTOR_SET
    run_protoc([f"--descriptor_set_out={descriptor_path}", "--include_imports", "--include_source_info"], protos)


def read_generated_files(directory: Path) -> dict[str, bytes]:
    paths = [path for pattern in ("*_pb2*", DESCRIPTOR_SET) for path in (directory / PACKAGE).glob(pattern)]
    return {path.name: path.read_bytes() for path in paths}


if __name__ == "__main__":
    if sys.argv[1:] == ["--check"]:
        with tempfile.TemporaryDirectory() as temporary_directory:
            generate_files(Path(temporary_directory))
            if read_generated_files(Path(temporary_directory)) != read_generated_files(ROOT):
                sys.exit("The stubs do not match protos/. Run `make stubs`.")
    else:
        generate_files(ROOT)
