"""The other tests turn XLA's optimisations off to compile sooner. Users have them on."""

import os
import subprocess
import sys
from pathlib import Path

SCRIPT = """
import numpy as np
import jinforeg as jr
from tests.problems import angle_solution, moons

X, y, truth = moons(200)
assert np.mean(jr.InfoRegClassifier().fit_predict(X, y) == truth) > 0.98

line = jr.density_cover(np.ones_like, (0, 1), 40)
ends = line.centres[[4, -5]]
solution = jr.solve(line, line.place_labels(ends, [0, 1]), b=0.05)
exact = angle_solution(np.ones_like, line.centres, ends, 0.05)
assert solution.converged and abs(solution.probs[:, 1] - exact).max() < 2e-3
"""


def test_the_classifier_and_the_solver_as_users_run_them():
    options = {"cwd": Path(__file__).parents[1], "env": os.environ | {"XLA_FLAGS": ""}}
    subprocess.run([sys.executable, "-c", SCRIPT], check=True, **options)
