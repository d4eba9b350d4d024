"""A release as an MLflow model folder, with its MLflow signature and its requirements."""

from importlib.metadata import version
from importlib.resources import files
from pathlib import Path
from typing import Any

import mlflow.pyfunc
import numpy as np
import polars as pl
from mlflow.models import Model, ModelSignature
from mlflow.types.schema import Array, ColSpec, DataType, Schema, TensorSpec

from twotower_core.release_manifest import Manifest
from twotower_core.spec.signature import Signature
from twotower_serving.embedder import input_columns

_REQUIREMENTS = ("twotower", "numpy", "polars", "safetensors", "scipy", "torch")
_TYPES = {
    pl.String: DataType.string,
    pl.Int64: DataType.long,
    pl.Float64: DataType.double,
    pl.Datetime: DataType.datetime,
}


def save_model(folder: Path, release: Path, catalogue: Path) -> None:
    """Write the model that `mlflow.pyfunc.load_model` opens, from two folders of files."""
    mlflow.pyfunc.save_model(
        folder,
        python_model=str(files("twotower_serving") / "mlflow_model.py"),
        artifacts={"release": str(release), "catalogue": str(catalogue)},
        pip_requirements=[f"{name}=={version(name).split('+')[0]}" for name in _REQUIREMENTS],
    )
    model = Model.load(folder)
    model.signature = _mlflow_signature(Manifest.read(release).signature)
    # This key of MLmodel leaves checking inputs to the model. MLflow's own check would drop an
    # unknown column in silence, and read a dict of lists as one row.
    described = model.to_dict() | {"is_signature_from_type_hint": True}
    Model.from_dict(described).save(folder / "MLmodel")


def _mlflow_signature(signature: Signature) -> ModelSignature:
    columns = input_columns(signature).items()
    return ModelSignature(
        Schema([ColSpec(_mlflow_type(dtype), name, required=False) for name, dtype in columns]),
        Schema([TensorSpec(np.dtype(np.float32), (-1, signature.model.dimensions))]),
    )


def _mlflow_type(dtype: Any) -> Any:
    if isinstance(dtype, pl.List):
        return Array(_mlflow_type(dtype.inner))
    return _TYPES[dtype.base_type()]
