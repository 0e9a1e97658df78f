"""Which kind of device the work will run on."""

import jax
from jax.sharding import Mesh


def on_cpu(mesh: Mesh | None = None) -> bool:
    """Whether the devices of `mesh`, or else JAX's default device, are CPUs."""
    device = jax.device_put(0).device if mesh is None else mesh.devices.flat[0]
    return device.platform == "cpu"
