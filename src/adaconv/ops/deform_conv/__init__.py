"""Deformable convolution, v1 and v2."""
