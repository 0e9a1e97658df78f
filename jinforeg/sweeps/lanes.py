"""Run a grid of solves through one compiled program, in chunks, on one device or a mesh."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jinforeg.convex.chunks import compiled, entries, iterations_per_call
from jinforeg.convex.core import Form, Inputs, Solution, on_rows, resume, saved_size
from jinforeg.covers.cover import Cover
from jinforeg.covers.trimming import nearest_first, trimmed
from jinforeg.devices import on_cpu
from jinforeg.progress import progress_bar

# Memberships times classes in the lanes of one call. A CPU runs them in turn, so this paces the
# progress bar; an accelerator runs them at once, in about 2 GB.
CHUNK_WORK = {"cpu": 1 << 20, "accelerator": 1 << 26}
SHARED, SPLIT = PartitionSpec(), PartitionSpec("lanes")


class Task(NamedTuple):
    """What all lanes share."""

    inputs: Inputs  # each lane sets its own `b` and `strength`
    fold: Any  # per row of the evidence; a lane hides the rows of its own fold
    read: Any  # the points at which solutions are returned


class Recipe(NamedTuple):
    """What fixes the compiled program."""

    form: Form
    reshape: Callable[[Cover, jax.Array], Cover] | None
    score: Callable[[jax.Array], Any] | None
    keep_probs: bool


def run_lanes(
    task: Task,
    recipe: Recipe,
    sizes: np.ndarray,
    settings: tuple[np.ndarray, np.ndarray, np.ndarray],
    mesh: Mesh | None,
) -> tuple[Solution, Any]:
    """Solutions and scores on the host, with axes `(sizes, b, strength, fold)`.

    `sizes` are the radii or values of `k`, and `settings` the other three axes.
    """
    grid_shape = tuple(len(axis) for axis in settings)
    lanes = [axis.ravel() for axis in np.meshgrid(*settings, indexing="ij")]
    n_lanes, n_devices = len(lanes[0]), 1 if mesh is None else mesh.size
    in_turn = on_cpu(mesh)
    work = entries(task.inputs)
    most = max(CHUNK_WORK["cpu" if in_turn else "accelerator"] // work, 1)
    n_chunks = min(max(-(-n_lanes // most), -(-n_devices // len(sizes))), n_lanes)
    # A group is one size and one chunk of lanes. Short ones repeat their last lane or group.
    chunks = _filled(n_lanes, -(-n_lanes // n_chunks))
    n_groups = len(sizes) * len(chunks)
    # An accelerator takes several groups at once: a power of two, so that grids share programs.
    wanted = 1 << (-(-n_groups // n_devices) - 1).bit_length()
    calls = _filled(n_groups, n_devices * (1 if in_turn else min(wanted, most // chunks.shape[1])))
    if recipe.reshape is not None:
        task = task._replace(inputs=task.inputs._replace(cover=nearest_first(task.inputs.cover)))
    solve = compiled(solve_groups, ("recipe", "in_turn", "mesh"), task.inputs, in_turn)
    shape = calls.shape[1], chunks.shape[1], saved_size(task.inputs, recipe.form)
    allowed = iterations_per_call(work, in_turn, shape[0] * shape[1] // n_devices)

    results = None
    mesh = None if mesh is None else Mesh(mesh.devices.ravel(), ("lanes",))
    # This replaces any mesh that the caller has set, whose axes would clash with ours.
    with jax.set_mesh(mesh), progress_bar(len(calls), "sweep") as bar:
        shared, split = (mesh and NamedSharding(mesh, spec) for spec in (SHARED, SPLIT))
        task = jax.device_put(jax.device_get(task), shared)
        blank = jax.device_put(np.zeros(shape, task.inputs.cover.mass.dtype), split)
        for groups in calls:
            size, chunk = np.divmod(groups, len(chunks))
            group_lanes = [axis[chunks[chunk]] for axis in lanes]
            saved, paused = blank, np.array(True)
            while np.any(paused):
                (part, paused), saved = solve(
                    task, allowed, sizes[size], group_lanes, saved, recipe, in_turn, mesh
                )
                paused = np.asarray(paused)
            if results is None:
                results = jax.tree.map(
                    lambda x: np.empty((len(sizes), n_lanes, *x.shape[2:]), x.dtype), part
                )
            for whole, piece in zip(jax.tree.leaves(results), jax.tree.leaves(part), strict=True):
                whole[size[:, None], chunks[chunk]] = piece
            bar.update()
    return jax.tree.map(lambda x: x.reshape(len(sizes), *grid_shape, *x.shape[2:]), results)


def solve_groups(
    task: Task,
    work: jax.Array,
    sizes: jax.Array,
    lanes: Any,
    saved: jax.Array,
    recipe: Recipe,
    in_turn: bool,
    mesh: Mesh | None,
) -> Any:
    """For each group, reshape the cover once, and `resume` the group's lanes on it."""

    def group(task: Task, work: jax.Array, size: jax.Array, *lanes: Any) -> Any:
        inputs = task.inputs
        if recipe.reshape is not None:
            inputs = inputs._replace(cover=trimmed(recipe.reshape(inputs.cover, size)))

        def lane(setting: Any) -> Any:
            (b, strength, fold), saved = setting
            evidence = inputs.evidence * (task.fold != fold)[:, None]
            own = inputs._replace(evidence=evidence, b=b, strength=strength)
            found, saved, paused = resume(own, saved, work, recipe.form)
            found = on_rows(found, task.read)
            score = None if recipe.score is None else recipe.score(found.probs)
            if not recipe.keep_probs:
                found = found._replace(probs=None, reached=None)
            return ((found, score), paused), saved

        # Batched lanes all wait for the slowest, which only pays on an accelerator.
        return jax.lax.map(lane, lanes) if in_turn else jax.vmap(lane)(lanes)

    def on_one_device(task: Task, work: jax.Array, *groups: Any) -> Any:
        if in_turn:
            only = group(task, work, *jax.tree.map(lambda x: x[0], groups))
            results, saved = jax.tree.map(lambda x: x[None], only)
        else:
            results, saved = jax.vmap(functools.partial(group, task, work))(*groups)
        return results if mesh is None else jax.lax.all_gather(results, "lanes", tiled=True), saved

    if mesh is None:
        return on_one_device(task, work, sizes, lanes, saved)
    specs: Any = {"in_specs": (SHARED, SHARED, SPLIT, SPLIT, SPLIT), "out_specs": (SHARED, SPLIT)}
    spread = jax.shard_map(on_one_device, mesh=mesh, check_vma=False, **specs)
    return spread(task, work, sizes, lanes, saved)


def _filled(count: int, width: int) -> np.ndarray:
    """The indices below `count` in rows of `width`, the last repeated to fill its row."""
    return np.minimum(np.arange(-(-count // width) * width), count - 1).reshape(-1, width)
