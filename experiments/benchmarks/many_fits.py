"""Compilations and memory over many small fits of varied shape, and the wait after Ctrl-C.

python -m experiments.benchmarks.many_fits [--fits 500]
"""

import argparse
import os
import signal
import threading
import time
import warnings
from pathlib import Path

import jax
import numpy as np

from experiments.common import (
    clusters,
    draw_per_class,
    only_labelled,
    peak_gigabytes,
    print_rows,
    timed,
)
from jinforeg import InfoRegClassifier

SLOW_SECONDS = 0.1


def fit(X: np.ndarray, truth: np.ndarray) -> None:
    InfoRegClassifier().fit(X, only_labelled(truth, draw_per_class(truth, 3)))


def many(n_fits: int) -> None:
    durations, rng, rows, start = [], np.random.default_rng(0), {}, time.perf_counter()

    def record(event: str, duration: float, **_: object) -> None:
        if event.endswith("backend_compile_duration"):
            durations.append(duration)

    jax.monitoring.register_event_duration_secs_listener(record)
    for count in range(1, n_fits + 1):
        fit(*clusters(*rng.integers([300, 2, 2], [6001, 65, 21])))
        if count in (60, 200, n_fits):
            rows[str(count)] = {
                "slow compilations": str(sum(duration > SLOW_SECONDS for duration in durations)),
                "peak, GB": f"{peak_gigabytes():.2f}",
                "memory maps": str(len(Path("/proc/self/maps").read_text().splitlines())),
                "s": f"{time.perf_counter() - start:.0f}",
            }
    print_rows("fits", rows)


def interrupted(delays: list[float]) -> None:
    large, small, rows = clusters(1_000_000, 8), clusters(500), {}
    fit(*small)
    for delay in delays:
        threading.Timer(delay, os.kill, (os.getpid(), signal.SIGINT)).start()
        start = time.perf_counter()
        try:
            fit(*large)
            time.sleep(delay)
        except KeyboardInterrupt:
            stopped = time.perf_counter() - start - delay
            rows[f"{delay:g}"] = {
                "stops after, s": f"{stopped:.2f}",
                "next fit, s": f"{timed(lambda: fit(*small))[0]:.2f}",
            }
    print_rows("Ctrl-C in a fit of a million rows at, s", rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fits", type=int, default=500)
    parser.add_argument("--interrupt-at", type=float, nargs="*", default=[2, 10, 15, 20])
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    many(arguments.fits)
    if arguments.interrupt_at:
        interrupted(arguments.interrupt_at)


if __name__ == "__main__":
    main()
