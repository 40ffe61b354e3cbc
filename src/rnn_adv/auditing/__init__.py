"""Attacks and proofs over a dataset, as verdicts and a report."""
