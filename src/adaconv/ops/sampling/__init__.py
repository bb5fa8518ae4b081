"""Bilinear sampling, shared by the deformable operators."""
