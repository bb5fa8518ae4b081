"""Involution: a kernel for each position, shared by a group of channels."""
