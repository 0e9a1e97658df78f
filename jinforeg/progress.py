"""Tell an eager caller how a long call is going, and whether it converged."""

import contextlib
import sys
import threading
import warnings
from collections.abc import Iterator
from concurrent.futures import Future, wait
from typing import Any

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from tqdm import tqdm

from jinforeg.checks import is_traced

# Calls shorter than this show nothing.
QUIET_SECONDS = 2.0


def progress_bar(total: int | None, description: str) -> tqdm:
    """A bar that appears only on a terminal or in a notebook, once the call has proved slow."""
    # A notebook's stream is no terminal, but it does redraw a line of text.
    disable = False if "ipykernel" in sys.modules else None
    return tqdm(total=total, desc=description, delay=QUIET_SECONDS, disable=disable, leave=False)


@contextlib.contextmanager
def elapsed_time(description: str) -> Iterator[None]:
    """A running clock for one compiled call, which cannot report from inside its loops."""
    with progress_bar(None, description) as bar:
        if bar.disable:
            yield
            return
        bar.bar_format = "{desc}: {elapsed}"
        finished = threading.Event()

        def tick() -> None:
            while not finished.wait(0.5):
                bar.update()

        clock = threading.Thread(target=tick, daemon=True)
        clock.start()
        try:
            yield
        finally:
            finished.set()
            clock.join()


def report_convergence(converged: Any, message: str) -> None:
    """Warn the caller of a public function, if it is known not to have converged."""
    if not is_traced(converged) and not np.all(converged):
        warnings.warn(message, ConvergenceWarning, stacklevel=4)


def result_of(future: Future) -> Any:
    """Wait in short spells. Some libraries make an endless wait deaf to Ctrl-C, as does Windows."""
    while not wait([future], timeout=0.1).done:
        pass
    return future.result()
