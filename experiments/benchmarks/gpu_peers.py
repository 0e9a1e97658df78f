"""The few-label path on a CUDA GPU, beside sparse propagation written in PyTorch and in CuPy.

python -m experiments.benchmarks.gpu_peers FOLDER [--sets NAME ...] [--rows 1000000]

It needs `torch` and `cupy`. The peers run graphlearning's default method and settings, Poisson
learning by conjugate gradients, in float32 on a CSR matrix that is ordered for locality and already
on the GPU. Fits are timed from labels on the host to classes on the host.
"""

import os
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import scipy.sparse
from scipy.sparse.csgraph import reverse_cuthill_mckee

import jinforeg as jr
from experiments.common import (
    accuracy_elsewhere,
    clusters,
    draw_per_class,
    folder_parser,
    load_sets,
    only_labelled,
    print_table,
    timed,
    usual_time,
)
from experiments.peers import Classifier
from jinforeg.covers.device_search import nearest
from jinforeg.covers.neighbours import NeighbourSearch

K, TOLERANCE = 10, 1e-3
# Reading the residual makes the host wait for the GPU, so the peers do it seldom.
STEPS_PER_TEST = 10


def gaussian_graph(X: np.ndarray) -> scipy.sparse.csr_array:
    """graphlearning's weights, on exact neighbours."""
    indices, squared = NeighbourSearch(X, exact=True).among_points(K)
    weights = np.exp(-4 * squared[:, 1:] / squared[:, -1:])
    rows = weights.ravel(), indices[:, 1:].ravel(), K * np.arange(len(X) + 1)
    graph = scipy.sparse.csr_array(rows, (len(X), len(X)))
    return (graph + graph.T) / 2


def in_torch(matrix: Any) -> tuple[Any, Any, Callable, Callable]:
    """The library, the matrix on the GPU, and the ways there and back."""
    import torch

    def put(array: np.ndarray) -> Any:
        return torch.from_numpy(array).cuda()

    parts = put(np.int32(matrix.indptr)), put(np.int32(matrix.indices)), put(matrix.data)
    return torch, torch.sparse_csr_tensor(*parts, matrix.shape), put, lambda x: x.cpu().numpy()


def in_cupy(matrix: Any) -> tuple[Any, Any, Callable, Callable]:
    """The same in CuPy, whose products take column-major operands."""
    import cupy
    import cupyx.scipy.sparse

    on_gpu = cupyx.scipy.sparse.csr_matrix(scipy.sparse.csr_matrix(matrix))
    return cupy, on_gpu, lambda x: cupy.asarray(x, order="F"), cupy.asnumpy


def poisson(graph: Any, library: Callable) -> Classifier:
    order = reverse_cuthill_mckee(graph, symmetric_mode=True)
    graph, place = graph[order][:, order], np.argsort(order)
    scale = np.float32(graph.sum(axis=1) ** -0.5)[:, None]
    laplacian = scipy.sparse.eye_array(len(order)) - graph * scale * scale.T
    xp, matrix, put, get = library(laplacian.tocsr().astype(np.float32).sorted_indices())
    zeros, place_there = {}, put(place)

    def fit(y: np.ndarray) -> np.ndarray:
        rows, n_classes = np.flatnonzero(y >= 0), y.max() + 1
        labels = np.eye(n_classes, dtype=np.float32)[y[rows]]
        if n_classes not in zeros:
            zeros[n_classes] = put(np.zeros((len(y), n_classes), np.float32))
        u, residual = xp.zeros_like(zeros[n_classes]), xp.zeros_like(zeros[n_classes])
        residual[put(place[rows])] = put(scale[place[rows]] * (labels - labels.mean(axis=0)))
        direction, size = 1 * residual, (residual * residual).sum(0)
        while float(size.sum()) > TOLERANCE**2:
            for _ in range(STEPS_PER_TEST):
                image = matrix @ direction
                length = size / (direction * image).sum(0)
                u += length * direction
                residual -= length * image
                size, previous = (residual * residual).sum(0), size
                direction = residual + size / previous * direction
        return get(u.argmax(1)[place_there])

    return fit


def torch_neighbours(X: np.ndarray) -> np.ndarray:
    """Exact neighbours by blocked float32 products and `topk`."""
    import torch

    points = torch.from_numpy(X).cuda()
    offset = -0.5 * (points * points).sum(1)
    blocks = points.split((1 << 29) // len(X))
    found = [torch.addmm(offset, block, points.T).topk(K + 1).indices for block in blocks]
    return torch.cat(found).cpu().numpy()


def compare(X: np.ndarray, truth: np.ndarray) -> dict[str, str]:
    rows = draw_per_class(truth, 5)
    y, X = only_labelled(truth, rows), X - X.mean(axis=0)
    cover, graph = jr.knn_cover(X), gaussian_graph(X)
    fits = {
        "propagate": lambda y: np.asarray(jr.propagate(cover, y).scores.argmax(axis=1)),
        "classify": lambda y: np.asarray(jr.classify(cover, y).probs.argmax(axis=1)),
        "InfoRegClassifier": lambda y: jr.InfoRegClassifier().fit_predict(None, y, cover),
        "Poisson, PyTorch": poisson(graph, in_torch),
        "Poisson, CuPy": poisson(graph, in_cupy),
    }
    cells = {}
    for name, fit in fits.items():
        first, found = timed(lambda fit=fit: fit(y))
        again, right = usual_time(lambda fit=fit: fit(y), 1), accuracy_elsewhere(found, truth, rows)
        cells[name] = f"{first:.2f} s, then {1e3 * again:.1f} ms; {right:.1f}%"
    searches = {
        "Neighbours": lambda: np.asarray(nearest(X, X, np.ones(len(X), bool), K + 1)[0]),
        "Neighbours, PyTorch": lambda: torch_neighbours(X),
    }
    for name, search in searches.items():
        cells[name] = f"{timed(search)[0]:.2f} s, then {1e3 * usual_time(search, 1):.0f} ms"
    return cells


def main() -> None:
    parser = folder_parser(__doc__, ["optdigits", "mnist_vae", "fashion_pca"])
    parser.add_argument("--rows", type=int, nargs="*", default=[1_000_000], help="generated sets")
    arguments = parser.parse_args()
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # Three libraries share the card.
    sets = {name: (d["X"], d["y"]) for name, d in load_sets(arguments.folder, arguments.sets)}
    sets |= {f"{n_rows:,} generated rows": clusters(n_rows) for n_rows in arguments.rows}
    for name, (X, truth) in sets.items():
        print_table(jax.devices()[0].device_kind, {name: compare(X, truth.astype(int))})


if __name__ == "__main__":
    main()
