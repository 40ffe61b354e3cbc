"""Exact verification of tree ensembles in raw units."""
