"""The tools that CPU kernels are written with."""
