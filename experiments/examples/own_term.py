"""A constrained solve with an own term: known class shares mend a boundary that the labels miss.

python -m experiments.examples.own_term [--rows 1000]
"""

import argparse

import jax
import jax.numpy as jnp
import numpy as np

import jinforeg as jr

SHARES = np.array([0.75, 0.25])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1000)
    n_rows = parser.parse_args().rows

    # An even strip has no gap to guide the boundary, so information alone puts it in the middle.
    X = np.random.default_rng(0).uniform(0, [4, 1], (n_rows, 2))
    truth = (X[:, 0] > 4 * SHARES[0]).astype(int)
    y = np.where(np.abs(X[:, 0] - 2) > 1.8, truth, -1)  # Only its two ends are labelled.
    cover = jr.knn_cover(X)

    def solved(weight: float | jax.Array, start: jax.Array | None = None) -> jr.Solution:
        def off_shares(probs: jax.Array) -> jax.Array:
            return weight * jnp.square(probs.mean(axis=0) - SHARES).sum()

        return jr.solve(cover, y, constraint="expected", b=0.02, penalty=off_shares, start=start)

    # All weights share one compiled program, and each solve starts from the one before.
    probs = None
    for weight in (0.0, 0.3, 1.0, 3.0):
        solution = solved(weight, probs)
        probs = solution.probs
        print(
            f"weight {weight:g}: accuracy {100 * np.mean(probs.argmax(axis=1) == truth):.1f}%, "
            f"share of class 0 {probs[:, 0].mean():.3f}, {solution.n_iter} steps"
        )

    # The solution has gradients in whatever the term closes over.
    slope = jax.jit(jax.grad(lambda weight: solved(weight).probs[:, 0].mean()))(1.0)
    print(f"at weight 1, that share grows by {slope:.4f} per unit of weight")


if __name__ == "__main__":
    main()
