"""Item vectors laid flat, for people to look at."""

import numpy as np

from twotower_core.arrays import Floats

_FITTED_ON = 5000


def flatten(vectors: Floats) -> Floats:
    """`[N, 2]`: the two principal components of the vectors' directions, within the unit disc."""
    lengths = np.sqrt(np.einsum("ij,ij->i", vectors, vectors))[:, None] + 1e-12
    some = slice(None, None, len(vectors) // _FITTED_ON + 1)
    sample = vectors[some] / lengths[some]
    mean = sample.mean(axis=0)
    axes = np.linalg.eigh((sample - mean).T @ (sample - mean)).eigenvectors[:, :-3:-1]
    flat = vectors @ axes / lengths - mean @ axes
    scaled: Floats = flat / (np.linalg.norm(flat, axis=1).max() + 1e-12)
    return scaled
