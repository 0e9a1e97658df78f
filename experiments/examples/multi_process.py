"""One sweep and one `fit_em` shared by two processes under `jax.distributed`, on loopback.

python -m experiments.examples.multi_process

On several hosts, run `work` on each, with the address of the first; see docs/sweeps.md.
"""

import multiprocessing
import socket

import jax
import numpy as np
import optax
from sklearn.datasets import make_moons

import jinforeg as jr
from experiments.common import draw_per_class, only_labelled

N_PROCESSES = 2


def work() -> None:
    """Every process makes the same calls on the same data, and gets the whole result."""
    mesh = jax.make_mesh((jax.device_count(),), ("devices",))
    X, truth = make_moons(200, noise=0.1, random_state=0)
    y = only_labelled(truth, draw_per_class(truth, 10))
    grid = {"b": [0.0, 0.1, 0.2], "radius": [0.3, 0.4]}
    model = lambda weights, x: x @ weights, np.zeros((2, 2)), X, y, optax.adam(0.1)
    for name, run in {
        "sweep": lambda mesh: jr.sweep(X, y, **grid, mesh=mesh).probs,
        "fit_em": lambda mesh: jr.fit_em(*model, n_steps=50, mesh=mesh).params,
    }.items():
        np.testing.assert_allclose(run(mesh), run(None), atol=1e-4)
        print(f"process {jax.process_index()}: {name} on {mesh.size} devices agrees with one")


def on_loopback(port: int, index: int) -> None:
    address = f"127.0.0.1:{port}"
    jax.config.update("jax_platforms", "cpu")
    jax.distributed.initialize(
        address, N_PROCESSES, index, coordinator_bind_address=address, initialization_timeout=60
    )
    work()
    jax.distributed.shutdown()


def main() -> None:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    start = multiprocessing.get_context("spawn").Process
    processes = [start(target=on_loopback, args=(port, index)) for index in range(N_PROCESSES)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    raise SystemExit(any(process.exitcode for process in processes))


if __name__ == "__main__":
    main()
