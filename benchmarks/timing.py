"""Timing two things side by side."""

import time
from collections.abc import Callable
from statistics import median


def race(
    name: str, ours: Callable[[], object], peer: Callable[[], object], repeats: int = 3, warm: bool = True
) -> tuple:
    """Print both medians and their ratio, and return the last results. Turns alternate, so drift hits both."""
    if warm:
        ours()
    seconds, results = ([], []), [None, None]
    for _ in range(repeats):
        for side, work in enumerate((ours, peer)):
            start = time.perf_counter()
            results[side] = work()
            seconds[side].append(time.perf_counter() - start)
    mine, theirs = map(median, seconds)
    print(f"{name}: ours {mine:.3g} s, peer {theirs:.3g} s, {theirs / mine:.1f}x", flush=True)
    return tuple(results)
