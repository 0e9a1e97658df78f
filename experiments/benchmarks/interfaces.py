"""Time and memory of each public interface, beside the fastest peer or a stated baseline.

python -m experiments.benchmarks.interfaces [--only WORD ...]

Each case runs in a new process, on generated data. The ratio is the baseline's time over ours,
both on a repeated call; the peak is that of the whole process before the baseline runs.
"""

import argparse
import warnings

import jax
from tqdm import tqdm

from experiments.benchmarks.interface_cases import CASES
from experiments.common import in_new_process, peak_gigabytes, print_rows, timed, usual_time


def measure(name: str) -> dict[str, str]:
    warnings.simplefilter("ignore")
    case = CASES[name]()
    first = timed(lambda: jax.block_until_ready(case.ours()))[0]
    again, peak = usual_time(lambda: jax.block_until_ready(case.ours()), 1), peak_gigabytes()
    row = {"first, s": f"{first:.2f}", "again, s": f"{again:.3g}", "peak, GB": f"{peak:.2f}"}
    if case.baseline is None:
        return row
    theirs = timed(case.baseline)[0]
    theirs = usual_time(case.baseline, 1) if theirs < 3 else theirs
    return row | {
        "baseline": case.against,
        "its s": f"{theirs:.3g}",
        "ratio": f"{theirs / again:.1f}",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", default=[""], help="words in the names of the cases")
    words = parser.parse_args().only
    names = [name for name in CASES if any(word in name for word in words)]
    print_rows("case", {name: in_new_process(measure, name) for name in tqdm(names, disable=None)})


if __name__ == "__main__":
    main()
