"""Tools shared by the Triton kernels."""
