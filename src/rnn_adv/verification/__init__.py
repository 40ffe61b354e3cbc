"""Proofs that every record of a feasible set raises an alert."""
