"""What the CPU that kernels are compiled for can do."""

from llvmlite import binding
from numba import config


def _features() -> str:
    chosen = getattr(config, "CPU_FEATURES", None)
    return str(binding.get_host_cpu_features().flatten() if chosen is None else chosen)


FEATURES = frozenset(name[1:] for name in _features().split(",") if name.startswith("+"))

VECTOR_BYTES = 64 if "avx512f" in FEATURES else 32 if "avx" in FEATURES else 16
# Lanes for work that any width suits: at least eight, or else a register of float32.
LANES = max(VECTOR_BYTES // 4, 8)
REGISTERS = 32 if "avx512f" in FEATURES or "neon" in FEATURES else 16

# What one thread's working set may take: half of a small L2 cache.
CACHE_BYTES = 256 * 1024
