"""The rules that take a draft where the seed would have drawn another token. Each returns None to keep the draw."""

import math

import numpy as np
from numpy.typing import NDArray

from common.speculation.settings import External

Distribution = NDArray[np.float64]


def softmax(scores: NDArray[np.float32], temperature: float = 1, floor: float = -math.inf) -> Distribution:
    weights = np.exp((scores.astype(np.float64) - scores.max()) / temperature) * (scores >= floor)
    return np.asarray(weights / weights.sum())


def by_rejection(target: Distribution, external: External, index: int, seed: int) -> int | None:
    """For the client's draft at `index`. Without a threshold, the result follows `target` (Leviathan et al., 2023)."""
    drafted = softmax(np.frombuffer(external.logits, np.float32).reshape(-1, len(target))[index])
    token, (test, pick) = external.tokens[index], np.random.default_rng([seed, index]).random(2)
    if target[token] > 0 and target[token] >= (external.threshold or test) * drafted[token]:
        return token
    residual = np.maximum(target - drafted, 0).cumsum()
    return int(residual.searchsorted(pick * residual[-1], side="right")) if residual[-1] > 1e-12 else None


def by_typicality(target: Distribution, drafts: list[int], threshold: float) -> int | None:
    """The likeliest draft that is not too unlikely, where a flat distribution lowers the bar (Cai et al., 2024)."""
    entropy = -float(target[target > 0] @ np.log(target[target > 0]))
    best = max(drafts, key=lambda token: target[token])
    return best if target[best] > min(threshold, math.sqrt(threshold) * math.exp(-entropy)) else None
