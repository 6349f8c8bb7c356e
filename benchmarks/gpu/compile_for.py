"""With JAX: compile_for.py TARGET STABLEHLO prints the kernels and MiB of a program on that GPU."""

import os
import re
import sys
from pathlib import Path

os.environ |= {"JAX_PLATFORMS": "cpu", "JAX_ENABLE_X64": "1", "TF_CPP_MIN_LOG_LEVEL": "3"}

from jax.experimental import topologies
from jax.extend.backend import get_compile_options
from jax.extend.mlir import deserialize_portable_artifact
from jax.interpreters.mlir import make_ir_context
from jaxlib.xla_client import DeviceList

target, program = map(Path, sys.argv[1:])
# Without "cuda" this would be a TPU, which looks for a cloud's address.
(device,) = topologies.get_topology_desc("gpu", "cuda", target_config=target.read_text(), topology="1x1x1").devices
with make_ir_context():
    module = deserialize_portable_artifact(program.read_bytes())
    compiled = device.client.compile(module, DeviceList((device,)), get_compile_options(1, 1))
entry = compiled.hlo_modules()[0].to_string().partition("\nENTRY ")[2]
kernels = len(re.findall(r"[ )](?:fusion|custom-call|copy|sort)\(", entry))
memory = compiled.get_compiled_memory_stats()
peak = memory.argument_size_in_bytes + memory.output_size_in_bytes + memory.temp_size_in_bytes
print(f"{kernels:,} | {peak / 2**20:,.0f}")
