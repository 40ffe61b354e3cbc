"""Markdown tables."""

import numpy as np


def format_table(header, rows):
    return "\n".join("| " + " | ".join(map(str, cells)) + " |" for cells in (header, ["---"] * len(header), *rows))


def format_percentages(shares):
    """Return one share, or the mean and standard deviation of several, in percent."""
    if shares is None:
        return "none"
    shares = 100 * np.atleast_1d(shares)
    return f"{shares.mean():.1f}" + (f" ± {shares.std(ddof=1):.1f}" if len(shares) > 1 else "")
