import gc
import os
from importlib.metadata import version

# Each core has a test worker, and idle threads of the others would spin on it.
os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", PJRT_NPROC="1")
# The older code generator compiles a quarter sooner, but later versions refuse its flag.
if version("jaxlib").startswith("0.10."):
    os.environ.setdefault("XLA_FLAGS", "--xla_cpu_use_fusion_emitters=false")

import jax
import pytest
from hypothesis import settings

jax.config.update("jax_num_cpu_devices", 2)
# Compilation is most of the time that these small problems take.
jax.config.update("jax_disable_most_optimizations", True)
gc.set_threshold(100_000)  # Tracing makes many objects, and few of them are garbage.
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=10, database=None)
settings.load_profile("seeded")


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture
def compilations():
    """A list that grows by one name for each XLA compilation."""
    names = []

    def record(event, duration, **details):
        if event == "/jax/core/compile/backend_compile_duration":
            names.append(details.get("fun_name"))

    jax.monitoring.register_event_duration_secs_listener(record)
    yield names
    jax.monitoring.unregister_event_duration_listener(record)
