"""Times the KV cache and the scheduler: `python -m benchmarks.caching`."""

import argparse
import itertools
import random
import secrets
import statistics
import time

import psutil

from benchmarks.servers import running
from common.decoding.settings import Sampling, Stopping
from common.engine.budget import Budget
from common.engine.intake import Intake
from common.engine.messages import Event, Job
from common.engine.plan import Outcome
from common.engine.policy import Policy
from common.engine.scheduler import Scheduler
from common.kv.cache import KvCache
from common.kv.groups import Group, PoolShape
from common.kv.pool import Reuse
from common.kv.prefix_index import next_key, root_key, spell
from common.kv.retention import USUAL
from splitserve import Client, make_request

_PAGE = 64


def _tokens(count: int) -> list[int]:
    return random.choices(range(100, 20000), k=count)


def chat(model: str) -> None:
    """Five turns, of which the last prompt has 2,000 tokens."""
    with running("serve", model) as pair, Client(pair.address) as client:

        def first_token_ms(prompt: list[int], salt: str, answer: int) -> float:
            result = client.generate(make_request(prompt, max_tokens=answer, end_id=-1, cache_salt=salt))
            prompt += result.beams[0].output_token_ids
            return result.perf_metrics.first_token_ms

        for opening, question, answer in (400, 50, 350), (400, 200, 200), (1200, 120, 80), (400, 320, 80):
            history, salt = _tokens(opening), secrets.token_hex(8)
            for _ in range(4):
                first_token_ms(history, salt, answer)
                history += _tokens(question)
            cold, warm = (first_token_ms(list(history), one, 1) for one in (secrets.token_hex(8), salt))
            shape = f"{opening} tokens, then answers of {answer} and questions of {question}"
            print(f"chat of {shape}: {warm:.0f} ms, {warm / cold:.0%} of {cold:.0f} cold")


def scheduling(slots: int, waiting: int, pool_tokens: int, policy: Policy) -> float:
    """Milliseconds a step for planning and taking in its results, as requests of 1,000 and 200 tokens come and go."""
    events: list[Event] = []
    cache = KvCache([PoolShape(Group([0]), pool_tokens // _PAGE, _PAGE, 256)], Reuse())
    scheduler, numbers, spent, steps = Scheduler(cache, policy, slots, 1, events), itertools.count(), 0.0, 3000
    for _ in range(steps):
        arrivals = [
            Job(next(numbers), _tokens(1000), Sampling(), Stopping(200), "", "", rank=random.random())
            for _ in range(waiting - len(scheduler.seating.waiting))
        ]
        for job in arrivals:
            scheduler.seating.enqueue(job)
        began = time.perf_counter()
        plan = scheduler.plan(Budget(8 * slots))
        drawn = [[7.0, 0, 0, row.stop == 1199] for row in plan.rows if row.outputs]
        Intake(scheduler, events).finish(plan.outputs, Outcome(drawn, [], []))
        events.clear()
        spent += time.perf_counter() - began
    return spent / steps * 1000


def lookup_and_eviction(pages: int, pages_each: int) -> tuple[float, float]:
    """Microseconds a page: to find a cached prompt, and to cache a new one in a full pool."""
    cache, root = KvCache([PoolShape(Group([0]), pages, _PAGE, 256)], Reuse()), root_key("", "")
    [pool], stem, trials = cache.pools, _tokens(pages_each * _PAGE), 500

    def prompt(number: int) -> list[int]:
        return [1, number * 7919 % 1_000_003, *stem[2:]]

    def add(number: int) -> None:
        key, tokens, table = root, prompt(number), [pool.take() for _ in range(pages_each)]
        for place, page in enumerate(table):
            pool.offer(key, spelled := spell(tokens[place * _PAGE :][:_PAGE]), page, USUAL)
            key = next_key(key, spelled)
        pool.release(table)

    for number in range(count := pages // pages_each):
        add(number)
    began = time.perf_counter()
    found = sum(cache.match(root, prompt(random.randrange(count))).tokens for _ in range(trials))
    assert found == trials * len(stem)
    middle = time.perf_counter()
    for number in range(count, count + trials):
        add(number)
    return (middle - began) / trials / pages_each * 1e6, (time.perf_counter() - middle) / trials / pages_each * 1e6


def window(model: str) -> None:
    flags = "--attention-window=256", "--sink-tokens=4", "--no-speculation"
    with running("generation", model, *flags) as server, Client(server.address) as client:
        [engine] = psutil.Process(server.process.pid).children()
        times = []
        for made, _ in enumerate(client.stream(make_request(_tokens(64), max_tokens=6000, end_id=-1)), 1):
            times.append(time.perf_counter())
            if made in (500, 2000, 5500):
                gap = statistics.median(after - before for before, after in itertools.pairwise(times[-200:]))
                print(f"window, {made} tokens: {engine.memory_info().rss >> 20} MiB, {gap * 1000:.1f} ms a token")


def main() -> None:
    parts = "scheduling", "lookup", "chat", "window"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    arguments = parser.parse_args()
    random.seed(0)
    if "scheduling" in arguments.only:
        policies = {"default": Policy(), "no-evict, equal-progress": Policy(reserves=True, shares_chunks=True)}
        for (name, policy), (slots, pool_tokens) in itertools.product(
            policies.items(), [(32, 1 << 17), (32, 1 << 14), (256, 1 << 19)]
        ):
            few, many = (scheduling(slots, waiting, pool_tokens, policy) for waiting in (10, 1000))
            print(f"{name}, {slots} slots, pool {pool_tokens}: {few:.3f} ms with 10 waiting, {many:.3f} with 1,000")
    if "lookup" in arguments.only:
        for pages_each, pages in itertools.product((16, 1), (2000, 20_000, 200_000)):
            lookup, eviction = lookup_and_eviction(pages, pages_each)
            print(
                f"{pages} cached pages, {pages_each} a prompt: lookup {lookup:.1f} us a page, eviction {eviction:.1f}"
            )
    if "chat" in arguments.only:
        chat(arguments.model)
    if "window" in arguments.only:
        window(arguments.model)


if __name__ == "__main__":
    main()
