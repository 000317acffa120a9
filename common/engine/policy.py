"""The scheduler's settings."""

from dataclasses import dataclass

from common.options import Options


@dataclass(frozen=True)
class Policy:
    reserves: bool = False  # a request is admitted only with room for its longest output, and is never preempted
    is_static: bool = False  # nobody is admitted until the batch has ended
    is_chunked: bool = True
    shares_chunks: bool = False  # prompts advance together, not one after another

    @staticmethod
    def of(options: Options) -> "Policy":
        return Policy(
            reserves=options.scheduler != "max-utilization",
            is_static=options.scheduler == "static-batch",
            is_chunked=options.chunking != "off",
            shares_chunks=options.chunking == "equal-progress",
        )
