"""A load generator for Splitserve's gRPC and for any server of the OpenAI completions API."""


class BenchError(Exception):
    """The benchmark cannot run as asked. It is shown without a traceback."""
