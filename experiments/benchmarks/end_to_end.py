"""From features to labels in a new process: imports, neighbours, compilation and the solve.

python -m experiments.benchmarks.end_to_end FOLDER [--sets fashion_pca]
python -m experiments.benchmarks.end_to_end FOLDER --scaling | --wide
"""

import importlib
import warnings
from pathlib import Path

import numpy as np

from experiments import peers
from experiments.common import (
    accuracy_elsewhere,
    clusters,
    draw_per_class,
    folder_parser,
    in_new_process,
    load_sets,
    only_labelled,
    peak_gigabytes,
    print_rows,
    timed,
)


def default(X: np.ndarray, y: np.ndarray) -> np.ndarray:
    from jinforeg import InfoRegClassifier

    return InfoRegClassifier().fit_predict(X, y)


def spreading(X: np.ndarray, y: np.ndarray) -> np.ndarray:
    return peers.label_spreading().fit(X, y).transduction_


def spreading_cut_short(X: np.ndarray, y: np.ndarray) -> np.ndarray:
    return peers.label_spreading().set_params(alpha=0.2, max_iter=30).fit(X, y).transduction_


METHODS = {
    "jinforeg": ("jinforeg", default),
    "graphlearning, Poisson": ("graphlearning", peers.poisson_from_features),
    "LabelSpreading": ("sklearn.semi_supervised", spreading),
    "LabelSpreading, alpha=0.2": ("sklearn.semi_supervised", spreading_cut_short),
}


def measure(method: str, folder: Path, name: str | tuple[int, ...]) -> dict[str, str]:
    warnings.simplefilter("ignore")
    if isinstance(name, tuple):
        X, truth = clusters(*name)
    else:
        data = next(load_sets(folder, [name]))[1]
        X, truth = data["X"], data["y"].astype(int)
    rows = draw_per_class(truth, 5)
    module, fit = METHODS[method]
    importing = timed(lambda: importlib.import_module(module))[0]
    first, found = timed(lambda: fit(X, only_labelled(truth, rows)))
    peak = peak_gigabytes()
    second = timed(lambda: fit(X, only_labelled(truth, rows)))[0]
    return {
        "import, s": f"{importing:.2f}",
        "import and first fit, s": f"{importing + first:.2f}",
        "second fit, s": f"{second:.2f}",
        "peak, GB": f"{peak:.2f}",
        "accuracy, %": f"{accuracy_elsewhere(found, truth, rows):.1f}",
    }


def main() -> None:
    parser = folder_parser(__doc__, ["fashion_pca"])
    parser.add_argument("--scaling", action="store_true", help="10^5 and 10^6 generated rows")
    parser.add_argument("--wide", action="store_true", help="60,000 generated rows of 768 features")
    arguments = parser.parse_args()
    folder = arguments.folder
    if arguments.scaling:
        sizes = {
            f"{n:,}": in_new_process(measure, "jinforeg", folder, (n,)) for n in (10**5, 10**6)
        }
        return print_rows("rows", sizes)
    if arguments.wide:
        methods = list(METHODS)[:2]
        return print_rows(
            "60,000 x 768", {m: in_new_process(measure, m, folder, (60_000, 768)) for m in methods}
        )
    for name in arguments.sets:
        print_rows(
            name, {method: in_new_process(measure, method, folder, name) for method in METHODS}
        )


if __name__ == "__main__":
    main()
