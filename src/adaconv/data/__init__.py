"""Labelled images on disk: layouts, decoding, checks and transforms."""
