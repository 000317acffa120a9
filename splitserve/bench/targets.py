"""The two protocols. Each streams one request, and notes when its tokens came."""

import contextlib
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import Any, Protocol

import aiohttp
import grpc
import msgspec

from splitserve import AsyncClient, Tls, make_request
from splitserve.bench import BenchError
from splitserve.bench.prompts import Prompt
from splitserve.v1 import Request


@dataclass(frozen=True)
class Settings:
    """What all requests have in common."""

    model: str = ""
    temperature: float = 1.0
    top_k: int = 50
    ignore_eos: bool = True
    timeout: float = 600
    api_key: str = field(default="", repr=False)
    tls: Tls | None = None


@dataclass
class Trace:
    """One request. Times are those of time.perf_counter."""

    due: float  # when it was to be sent: a client that falls behind must not flatter the server
    arrivals: list[float] = field(default_factory=list)  # of messages with output
    prompt_tokens: int = 0
    output_tokens: int = 0
    error: str | None = None


class Target(Protocol):
    async def send(self, prompt: Prompt, trace: Trace) -> None:
        """A failure goes into the trace."""

    async def tokenize(self, text: str) -> list[int]: ...

    async def close(self) -> None: ...


def is_url(address: str) -> bool:
    return address.startswith(("http://", "https://"))


@contextlib.asynccontextmanager
async def connect(address: str, settings: Settings) -> AsyncIterator[Target]:
    target = (_OpenAi if is_url(address) else _Grpc)(address, settings)
    try:
        yield target
    finally:
        await target.close()


class _Grpc:
    def __init__(self, address: str, settings: Settings) -> None:
        self._address, self._settings = address, settings
        # A failure is to be counted, not waited out.
        self._client = AsyncClient(address, token=settings.api_key or None, tls=settings.tls, retry_seconds=0)

    async def send(self, prompt: Prompt, trace: Trace) -> None:
        settings = self._settings
        request = make_request(
            prompt.content,
            max_tokens=prompt.max_tokens,
            temperature=settings.temperature,
            top_k=settings.top_k,
            top_p=1,
            min_p=0,
            end_id=-1 if settings.ignore_eos else None,
        )
        request.model = settings.model
        try:
            async for result in self._client.stream(request, timeout=settings.timeout):
                trace.arrivals.append(time.perf_counter())
                if result.is_final:
                    usage = result.usage
                    trace.prompt_tokens, trace.output_tokens = usage.prompt_tokens, usage.completion_tokens
        except grpc.RpcError as error:
            trace.error = _grpc_failure(error)

    async def tokenize(self, text: str) -> list[int]:
        """An unstreamed result begins with its prompt."""
        request = Request(prompt=text, max_tokens=1, model=self._settings.model)
        try:
            result = await self._client.generate(request, timeout=self._settings.timeout)
        except grpc.RpcError as error:
            raise BenchError(f"{self._address}: {_grpc_failure(error)}") from None
        return result.beams[0].output_token_ids[: result.usage.prompt_tokens]

    async def close(self) -> None:
        await self._client.close()


def _grpc_failure(error: grpc.RpcError) -> str:
    return f"{error.code().name}: {error.details()}"


class _Usage(msgspec.Struct):
    prompt_tokens: int
    completion_tokens: int


class _Choice(msgspec.Struct):
    text: str = ""
    finish_reason: str | None = None


class _Chunk(msgspec.Struct):
    choices: list[_Choice] = []
    usage: _Usage | None = None
    error: Any = None


_decode_chunk = msgspec.json.Decoder(_Chunk).decode


class _OpenAi:
    def __init__(self, url: str, settings: Settings) -> None:
        self._url = url.rstrip("/").removesuffix("/completions").removesuffix("/v1") + "/v1/completions"
        self._session = aiohttp.ClientSession(
            # A connection that the server closes just as it is used again would count as the server's failure.
            connector=aiohttp.TCPConnector(limit=0, force_close=True),
            timeout=aiohttp.ClientTimeout(total=settings.timeout),
            headers={"Authorization": f"Bearer {settings.api_key}"} if settings.api_key else {},
        )
        self._common = {
            **({"model": settings.model} if settings.model else {}),
            **{name: getattr(settings, name) for name in ("temperature", "top_k", "ignore_eos")},
            "top_p": 1,  # servers differ in their defaults
            "min_p": 0,
            "stream": True,
            "stream_options": {"include_usage": True},
        }

    async def send(self, prompt: Prompt, trace: Trace) -> None:
        body = {**self._common, "prompt": prompt.content, "max_tokens": prompt.max_tokens}
        try:
            async with self._session.post(self._url, json=body, allow_redirects=False) as response:
                if response.status == 200:
                    await self._read_events(response, trace)
                else:
                    trace.error = (
                        f"HTTP {response.status}: {(await response.content.read(300)).decode(errors='replace')}"
                    )
        except TimeoutError:
            trace.error = "timed out"
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, ValueError) as error:
            trace.error = f"{type(error).__name__}: {error}"

    @staticmethod
    async def _read_events(response: aiohttp.ClientResponse, trace: Trace) -> None:
        usage, finished = None, False
        async for line in response.content:
            if not line.startswith(b"data:") or (data := line[5:].strip()) == b"[DONE]":
                continue
            chunk = _decode_chunk(data)
            if chunk.error:
                raise ValueError(chunk.error)
            if chunk.choices:
                trace.arrivals.append(time.perf_counter())
                finished |= chunk.choices[0].finish_reason is not None
            usage = chunk.usage or usage
        if not finished or usage is None:
            raise ValueError(f"the stream ended without {'its usage' if finished else 'a finish reason'}")
        trace.prompt_tokens, trace.output_tokens = usage.prompt_tokens, usage.completion_tokens

    async def tokenize(self, text: str) -> list[int]:
        raise BenchError("prompts of given lengths need --tokenizer when the target is a URL")

    async def close(self) -> None:
        await self._session.close()
