"""The operators as layers: parameters and their initialisation."""
