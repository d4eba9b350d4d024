"""The spec: the one file a user writes. This package imports nothing heavy."""

from twotower_core.spec.spec import Spec

__all__ = ["Spec"]
