"""Takes those of ghz's flags and config keys that we use, and makes the config's call twice through grpcurl.

Like ghz, it first asks reflection for the symbol of the method. grpcurl only asks for the service.
ghz itself skips a key that it does not know. The names are from its runner/config.go and cmd/ghz/main.go.
"""

import argparse
import json
import uuid
from pathlib import Path

import grpc

from tests.support.reflection import fetch_files
from tests.support.tools import run

KEYS = {"name", "call", "data", "async", "rps", "concurrency", "connections", "duration", "duration-stop", "timeout"}
TLS_FLAGS = {"cacert": "cacert", "cert": "cert", "key": "key", "cname": "servername"}


def open_channel(flags):
    if flags.insecure:
        return grpc.insecure_channel(flags.host)
    pem_files = [path and Path(path).read_bytes() for path in (flags.cacert, flags.key, flags.cert)]
    options = [("grpc.ssl_target_name_override", flags.cname)] if flags.cname else []
    return grpc.secure_channel(flags.host, grpc.ssl_channel_credentials(*pem_files), options)


def resolve_method(flags, symbol):
    """Follows GetMethodDescFromReflect in ghz's protodesc/protodesc.go."""
    with open_channel(flags) as channel:
        [file, *_] = fetch_files(channel, file_containing_symbol=symbol)
    assert symbol in [
        f"{file.package}.{service.name}.{method.name}" for service in file.service for method in service.method
    ]


def main():
    parser = argparse.ArgumentParser(allow_abbrev=False)
    for flag in "config", "metadata", "metadata-file", *TLS_FLAGS:
        parser.add_argument(f"--{flag}")
    parser.add_argument("--insecure", action="store_true")
    parser.add_argument("host")
    flags = parser.parse_args()

    config = json.loads(Path(flags.config).read_text())
    assert config.keys() <= KEYS
    assert config["connections"] <= config["concurrency"]
    resolve_method(flags, config["call"].replace("/", "."))
    metadata = json.loads(Path(flags.metadata_file).read_text() if flags.metadata_file else flags.metadata or "{}")
    words = [f"-rpc-header={name}: {value}" for name, value in metadata.items()]  # its reflection calls have none
    words += [f"-{theirs}={value}" for ours, theirs in TLS_FLAGS.items() if (value := getattr(flags, ours))]
    words += ["-plaintext"] * flags.insecure
    for _ in range(2):
        data = json.dumps(config["data"]).replace("{{.UUID}}", str(uuid.uuid4()))
        assert "{{" not in data
        run("grpcurl", *words, "-d", data, flags.host, config["call"])


if __name__ == "__main__":
    main()
