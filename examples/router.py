"""A router of one's own, in two calls: it picks the context server, and hands its work on to a generation server.

python examples/router.py "Once upon a time" "The sea is"

Each context server has to be among the generation server's --context.
"""

import argparse
import asyncio
import contextlib
import zlib

from splitserve import AsyncClient, make_request


async def answer(prompt: str, contexts: list[AsyncClient], generation: AsyncClient) -> str:
    request = make_request(prompt, max_tokens=30, temperature=0)
    context = contexts[zlib.crc32(prompt[:200].encode()) % len(contexts)]  # prompts that begin alike share a cache
    hand_off = (await context.prefill(request)).context_phase_params
    result = await generation.generate(request, hand_off=hand_off)
    return f"{result.beams[0].text!r} (KV from {hand_off.disagg_info_endpoint})"


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("prompts", nargs="+")
    parser.add_argument("--contexts", default="127.0.0.1:50052", help="Context servers, with commas.")
    parser.add_argument("--target", default="127.0.0.1:50051", help="Generation servers, with commas.")
    arguments = parser.parse_args()

    async with contextlib.AsyncExitStack() as clients:
        contexts = [await clients.enter_async_context(AsyncClient(one)) for one in arguments.contexts.split(",")]
        generation = await clients.enter_async_context(AsyncClient(arguments.target))
        for line in await asyncio.gather(*(answer(prompt, contexts, generation) for prompt in arguments.prompts)):
            print(line)


if __name__ == "__main__":
    asyncio.run(main())
