"""Simulated attacks and ordinary traffic for training. They produce rows, never packets."""
