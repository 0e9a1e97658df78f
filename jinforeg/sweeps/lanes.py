"""Run a grid of solves through one compiled program, in chunks, on one device or a mesh."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jinforeg.convex.solve import Solution, on_rows, solve_points
from jinforeg.covers.cover import Cover
from jinforeg.covers.trimming import nearest_first, trimmed
from jinforeg.devices import on_cpu
from jinforeg.progress import progress_bar
from jinforeg.types import Constraint, Criterion

# Memberships times classes in the lanes of one call. A CPU runs them in turn, so this paces the
# progress bar; an accelerator runs them at once, in about 2 GB.
CHUNK_WORK = {"cpu": 1 << 20, "accelerator": 1 << 26}

# A small sweep on a CPU spends most of its time compiling, at a fixed cost for each kernel. Sums
# in one piece make fewer kernels, but would lose digits on a large cover.
SMALL_POINTS = 1024
SMALL_OPTIONS = {"xla_disable_hlo_passes": "tree_reduction_rewriter"}


class Task(NamedTuple):
    """What all lanes share."""

    cover: Cover
    evidence: Any
    point: Any
    fold: Any  # per row of `evidence`; a lane hides the rows of its own fold
    read: Any  # the points at which solutions are returned
    tol: Any
    max_iter: Any


class Recipe(NamedTuple):
    """What fixes the compiled program."""

    criterion: Criterion
    constraint: Constraint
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
    work = task.cover.weight.size * task.evidence.shape[1]
    most = max(CHUNK_WORK["cpu" if in_turn else "accelerator"] // work, 1)
    n_chunks = min(max(-(-n_lanes // most), -(-n_devices // len(sizes))), n_lanes)
    # A group is one size and one chunk of lanes. Short ones repeat their last lane or group.
    chunks = _filled(n_lanes, -(-n_lanes // n_chunks))
    n_groups = len(sizes) * len(chunks)
    # An accelerator takes several groups at once: a power of two, so that grids share programs.
    wanted = 1 << (-(-n_groups // n_devices) - 1).bit_length()
    calls = _filled(n_groups, n_devices * (1 if in_turn else min(wanted, most // chunks.shape[1])))
    if recipe.reshape is not None:
        task = task._replace(cover=nearest_first(task.cover))
    mesh = None if mesh is None else Mesh(mesh.devices.ravel(), ("lanes",))
    task = jax.device_put(jax.device_get(task), mesh and NamedSharding(mesh, PartitionSpec()))

    results = None
    solve = _solve_small if in_turn and len(task.cover.mass) <= SMALL_POINTS else _solve_large
    with progress_bar(len(calls), "sweep") as bar:
        for groups in calls:
            size, chunk = np.divmod(groups, len(chunks))
            group_lanes = [axis[chunks[chunk]] for axis in lanes]
            part = solve(task, sizes[size], group_lanes, recipe, in_turn, mesh)
            if results is None:
                results = jax.tree.map(
                    lambda x: np.empty((len(sizes), n_lanes, *x.shape[2:]), x.dtype), part
                )
            for whole, piece in zip(jax.tree.leaves(results), jax.tree.leaves(part), strict=True):
                whole[size[:, None], chunks[chunk]] = piece
            bar.update()
    return jax.tree.map(lambda x: x.reshape(len(sizes), *grid_shape, *x.shape[2:]), results)


def solve_groups(
    task: Task, sizes: jax.Array, lanes: Any, recipe: Recipe, in_turn: bool, mesh: Mesh | None
) -> Any:
    """For each group, reshape the cover once, and solve the group's lanes on it."""

    def group(task: Task, size: jax.Array, lanes: Any) -> Any:
        cover = task.cover
        if recipe.reshape is not None:
            cover = trimmed(recipe.reshape(cover, size))

        def lane(setting: Any) -> Any:
            b, strength, fold = setting
            evidence = task.evidence * (task.fold != fold)[:, None]
            arguments = evidence, task.point, task.tol, task.max_iter
            found = solve_points(
                cover, b, strength, *arguments, recipe.criterion, recipe.constraint
            )
            found = on_rows(found, task.read)
            score = None if recipe.score is None else recipe.score(found.probs)
            return found if recipe.keep_probs else found._replace(probs=None, reached=None), score

        # Batched lanes all wait for the slowest, which only pays on an accelerator.
        return jax.lax.map(lane, lanes) if in_turn else jax.vmap(lane)(lanes)

    def on_one_device(task: Task, *groups: Any) -> Any:
        if in_turn:
            only = group(task, *jax.tree.map(lambda x: x[0], groups))
            results = jax.tree.map(lambda x: x[None], only)
        else:
            results = jax.vmap(functools.partial(group, task))(*groups)
        return results if mesh is None else jax.lax.all_gather(results, "lanes", tiled=True)

    if mesh is None:
        return on_one_device(task, sizes, lanes)
    shared, split = PartitionSpec(), PartitionSpec("lanes")
    spread = jax.shard_map(
        on_one_device, mesh=mesh, in_specs=(shared, split, split), out_specs=shared, check_vma=False
    )
    return spread(task, sizes, lanes)


_compiled = functools.partial(jax.jit, solve_groups, static_argnames=("recipe", "in_turn", "mesh"))
_solve_large, _solve_small = _compiled(), _compiled(compiler_options=SMALL_OPTIONS)


def _filled(count: int, width: int) -> np.ndarray:
    """The indices below `count` in rows of `width`, the last repeated to fill its row."""
    return np.minimum(np.arange(-(-count // width) * width), count - 1).reshape(-1, width)
