"""From features on the host to classes on the host, beside a pipeline written in PyTorch.

python -m experiments.benchmarks.whole_fit FOLDER [--device cuda] [--shapes 100000,768,100 ...]

It needs `torch`. The peer stays on the device: blocked TF32 products with `topk`, a symmetric CSR
graph, and Poisson learning by conjugate gradients. jinforeg uses JAX's default device.
"""

import os
import warnings
from functools import partial

import numpy as np

import jinforeg as jr
from experiments.benchmarks.gpu_peers import STEPS_PER_TEST, TOLERANCE, K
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


def in_pytorch(X: np.ndarray, y: np.ndarray, device: str) -> np.ndarray:
    import torch

    torch.backends.cuda.matmul.allow_tf32 = True
    points, labels, n_rows = torch.from_numpy(X).to(device), torch.from_numpy(y).to(device), len(X)
    points = points - points.mean(0)
    offset = -0.5 * (points * points).sum(1)
    found = [
        torch.addmm(offset, block, points.T).topk(K + 1)
        for block in points.split((1 << 28) // n_rows)
    ]
    scores, columns = (torch.cat(part) for part in zip(*found, strict=True))
    squared = scores[:, :1] - scores[:, 1:]
    weights = torch.exp(-4 * squared / squared[:, -1:].clamp(min=1e-30)).ravel() / 2
    ends = torch.stack(
        [torch.arange(n_rows, device=device).repeat_interleave(K), columns[:, 1:].ravel()]
    )
    graph = torch.sparse_coo_tensor(
        torch.cat([ends, ends.flip(0)], 1), weights.repeat(2), (n_rows,) * 2
    )
    graph = graph.coalesce().to_sparse_csr()
    scale = (graph @ torch.ones(n_rows, 1, device=device)).rsqrt()

    source = (labels[:, None] == torch.arange(int(y.max()) + 1, device=device)).float()
    residual = scale * (source - (labels >= 0)[:, None] * source.sum(0) / source.sum())
    u, direction, size = torch.zeros_like(residual), residual.clone(), (residual**2).sum(0)
    for _ in range(1000):
        for _ in range(STEPS_PER_TEST):
            image = direction - scale * (graph @ (scale * direction))
            length = size / (direction * image).sum(0)
            u, residual = u + length * direction, residual - length * image
            size, previous = (residual**2).sum(0), size
            direction = residual + size / previous * direction
        if not size.sum() > TOLERANCE**2:
            break
    return u.argmax(1).cpu().numpy()


def compare(X: np.ndarray, truth: np.ndarray, device: str) -> dict[str, str]:
    rows, cells = draw_per_class(truth, 5), {}
    fits = {
        "the cover's path": lambda X, y: np.asarray(
            jr.classify(jr.knn_cover(X), y).probs.argmax(axis=1)
        ),
        "the whole default": jr.InfoRegClassifier().fit_predict,
        "PyTorch": partial(in_pytorch, device=device),
    }
    for name, fit in fits.items():
        call = partial(fit, X, only_labelled(truth, rows))
        first, found = timed(call)
        right = accuracy_elsewhere(found, truth, rows)
        cells[name] = f"{first:.2f} s, then {1e3 * usual_time(call):.0f} ms; {right:.1f}%"
    return cells


def main() -> None:
    parser = folder_parser(__doc__, ["mnist_vae"])
    parser.add_argument("--device", default="cuda", help="PyTorch's")
    shapes = ["100000,768,100", "1000000,64,10"]
    parser.add_argument("--shapes", nargs="*", default=shapes, help="rows,features,classes")
    arguments = parser.parse_args()
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # Two libraries share the card.
    warnings.simplefilter("ignore")
    sets = {name: (d["X"], d["y"]) for name, d in load_sets(arguments.folder, arguments.sets)}
    sets |= {shape: clusters(*map(int, shape.split(","))) for shape in arguments.shapes}
    print_table(
        "method",
        {
            name: compare(X, truth.astype(int), arguments.device)
            for name, (X, truth) in sets.items()
        },
    )


if __name__ == "__main__":
    main()
