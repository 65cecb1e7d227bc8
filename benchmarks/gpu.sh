#!/usr/bin/env bash
# On an H100: test the kernels, then time the solve and whole steps. Arguments go to solve.py, such as
# `--python PATH` for an interpreter with PyTorch. LIMIT is the most seconds that each of the three parts may take.
set -euo pipefail
cd "$(dirname "$0")/.."
export XLA_PYTHON_CLIENT_PREALLOCATE=false XLA_PYTHON_CLIENT_MEM_FRACTION=.95

part() {
    timeout --kill-after=10 "${LIMIT:-900}" "${PYTHON:-python}" "$@" || {
        status=$?
        [[ $status == 124 || $status == 137 ]] && echo "Stopped: '$*' was killed, or ran past LIMIT=${LIMIT:-900} seconds." >&2
        exit "$status"
    }
}

# Without a GPU the tests would pass in the interpreter, and prove nothing.
part -c '
import sys, jax
from cubit_jax.ops import resolve_implementation
if jax.default_backend() != "gpu":
    sys.exit("JAX finds no GPU. Install the cuda extra, and unset JAX_PLATFORMS.")
try:
    resolve_implementation("mosaic_gpu")
except ValueError as error:
    sys.exit(str(error))
print(f"{jax.devices()[0].device_kind}, jax {jax.__version__}")'
# Tuning the references' matrix products would take most of the tests' time.
XLA_FLAGS="--xla_gpu_autotune_level=0 --xla_gpu_enable_triton_gemm=false" part -m pytest -q -n 8 -m "slow or not slow" -k "not dense and not lowers" tests/ops/test_kernels.py tests/ops/test_mixers.py
part benchmarks/solve.py "$@"
part benchmarks/step.py
