"""Involution that generates its kernels as it goes, and again in the backward pass."""
