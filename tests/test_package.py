import ast
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import optax
import pytest

import jinforeg as jr
from jinforeg.covers.device_search import nearest_block
from tests.problems import moons

METHODS = ["convex", "few_labels", "candidates"]
LAYERS = ["features", "covers", "objectives", *METHODS, "mixture", "sweeps", "estimators"]
X, Y, _ = moons(60)
ADAM = optax.adam(0.1)


def test_importing_prints_nothing_and_changes_no_setting():
    script = (
        "import jax; before = dict(jax.config.values); import jinforeg;"
        "assert before.items() <= jax.config.values.items()"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True)
    assert done.stdout + done.stderr == b""


@pytest.mark.parametrize("layer", LAYERS[:-1])
def test_each_folder_imports_only_from_those_before_it(layer):
    imported = {
        node.module.split(".")[1]
        for path in (Path(jr.__file__).parent / layer).glob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.ImportFrom) and node.module.startswith("jinforeg.")
    }
    assert imported
    assert not imported & set(LAYERS[LAYERS.index(layer) + 1 :])
    assert layer not in METHODS or imported & set(METHODS) == {layer}


def test_every_folder_is_a_layer():
    folders = {path.parent.name for path in Path(jr.__file__).parent.glob("*/__init__.py")}
    assert folders == set(LAYERS)


def linear(params, x):
    return jax.numpy.matmul(x, params, precision="highest")


PROGRAMS = {
    "objectives": lambda cover, X, y: jax.grad(jr.average_information)(X**2, cover),
    "average": lambda cover, X, y: jr.solve(cover.with_radius(0.5), y, constraint="expected"),
    "minimax": lambda cover, X, y: jr.solve(cover, y, criterion="minimax"),
    "gradient": lambda cover, X, y: jax.grad(
        lambda y: jr.solve(cover, y, constraint="likelihood").objective
    )(y),
    "classify": lambda cover, X, y: jr.classify(cover, y),
    "fit_maxent": lambda cover, X, y: jr.fit_maxent(X, y),
    "fit_em": lambda cover, X, y: jr.fit_em(linear, X[:2], X, y, ADAM, penalty="fisher"),
    "neighbours": lambda cover, X, y: nearest_block(X, cover.geometry.features, cover.mass, 5),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_lowers_for_accelerators_in_full_float32_without_host_calls(name):
    cover = jr.radius_cover(X, 0.6)
    program = jax.jit(lambda X, y: jax.tree.leaves(PROGRAMS[name](jax.device_put(cover), X, y)))
    arguments = np.float32(X), np.float32(jr.as_evidence(Y))
    exported = jax.export.export(program, platforms=["cuda", "tpu"])(*arguments)
    lines = exported.mlir_module().splitlines()
    assert exported.platforms == ("cuda", "tpu")
    assert not [line for line in lines if "f64" in line or "callback" in line.split(" loc(")[0]]
    assert not [line for line in lines if "stablehlo.dot_general" in line and "HIGHEST" not in line]
