"""Which kind of device the work will run on, and the shapes that suit it."""

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

# A GPU loads this many columns at once, and gathers whole loads nearly twice as fast.
COLUMN_STEP = 4


def on_cpu(mesh: Mesh | None = None) -> bool:
    """Whether the devices of `mesh`, or else JAX's default device, are CPUs."""
    with jax.ensure_compile_time_eval():
        device = jax.device_put(0).device if mesh is None else mesh.devices.flat[0]
    return device.platform == "cpu"


def with_spare_classes(table: jax.Array) -> jax.Array:
    """`table`, on an accelerator with columns of zeros for classes that nothing names."""
    n_classes = table.shape[-1]
    spare = 0 if on_cpu() or n_classes < COLUMN_STEP else -n_classes % COLUMN_STEP
    return jnp.pad(table, [(0, 0)] * (table.ndim - 1) + [(0, spare)])
