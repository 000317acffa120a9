"""Seeded combinations of all features, served side by side through the pair, equal one server's answers."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.combinations import drawn_request


@pytest.mark.parametrize("batch", range(6))
def test_the_pair_equals_one_server(every_way, unsplit, batch):
    requests = [drawn_request(seed) for seed in range(16 * batch, 16 * batch + 16)]
    alone = [unsplit.generate_all(request) for request in requests]
    with ThreadPoolExecutor(16) as threads:
        for expected, together in zip(alone, threads.map(every_way, requests), strict=True):
            assert [result.beams for result in together] == [result.beams for result in expected]
