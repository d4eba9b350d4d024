"""Encoders that are functions from a column to vectors: pretrained text models, and your own."""

from collections.abc import Callable
from functools import cache
from pkgutil import resolve_name

import numpy as np
import polars as pl
from numpy.typing import ArrayLike

from twotower_core.arrays import Floats
from twotower_core.errors import InputError

# Takes N distinct values, none of them null, and gives N vectors of one length.
Encoder = Callable[[pl.Series], ArrayLike]

TEXT_MODEL = "sentence-transformers:"


def run_encoder(name: str, values: pl.Series) -> Floats:
    """Apply the encoder at an import path, or the text model named after `TEXT_MODEL`."""
    vectors = np.asarray(_encoder(name)(values), np.float32)
    if vectors.ndim != 2 or len(vectors) != len(values) or not np.isfinite(vectors).all():
        raise InputError(
            f"The encoder `{name}` must give one row of finite numbers for each value. "
            f"For {len(values)} values it gave an array of shape {vectors.shape}."
        )
    return vectors


@cache
def _encoder(name: str) -> Encoder:
    if name.startswith(TEXT_MODEL):
        return _text_model(name.removeprefix(TEXT_MODEL))
    try:
        encoder: Encoder = resolve_name(name)
    except (ImportError, AttributeError) as error:
        raise InputError(
            f"Cannot import the encoder `{name}`: {error}. Install it, or put it on PYTHONPATH."
        ) from None
    return encoder


def _text_model(name: str) -> Encoder:
    try:
        from sentence_transformers import SentenceTransformer
    except ImportError:
        raise InputError("`model.text_model` needs `pip install sentence-transformers`.") from None
    try:
        model = SentenceTransformer(name)
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot load `model.text_model` {name}: {error}") from None
    return lambda texts: model.encode(
        texts.to_list(), normalize_embeddings=True, show_progress_bar=False
    )
