"""A model as the directory that MLflow stores, registers and serves."""

import platform
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa

from orcalike.data.columns.raw_columns import RawColumns
from orcalike.data.columns.types import is_list, is_nested, is_time, kind_of
from orcalike.datasets.lineage import origins_to_json
from orcalike.datasets.reference import Origin
from orcalike.errors import ModelError
from orcalike.patches.mlflow import LOADER
from orcalike.tracking import store
from orcalike.tracking.requirements import requirements_of
from orcalike.utils.checks import listing, too_new

FORMAT_VERSION = 1
FLAVOR = "orcalike"
DIRECTORY = "orcalike-model"  # by which a version of ours is told from others
DESCRIPTION_FILE, MODEL_FILE, CODE_FILE = "MLmodel", "model.keras", "code.pkl"
DATASETS_FILE = "datasets.json"


@dataclass(frozen=True)
class ServedColumns:
    """What a served model takes and gives.

    Attributes:
        filled: The columns in `fill_nulls`.
        reals: The columns of the model's floating-point inputs.
    """

    features: dict[str, list[str]]
    raw: RawColumns
    results: pa.Schema
    filled: frozenset[str]
    reals: frozenset[str]


@dataclass(frozen=True)
class MlflowModel:
    """A `.keras` file. With `columns`, it also has a signature and can be served."""

    file: bytes
    code: bytes | None = None
    columns: ServedColumns | None = None
    why_not_served: str | None = None

    def files(self, origins: list[Origin]) -> dict[str, bytes]:
        store.load_mlflow()
        import mlflow.pyfunc
        import yaml

        description = mlflow.models.Model()
        own: dict[str, Any] = {"format_version": FORMAT_VERSION}
        if (columns := self.columns) is not None:
            description.signature = _signature(columns)
            own |= {"features": columns.features, "raw_columns": columns.raw.to_json()}
            environments = {"conda_env": "conda.yaml", "python_env": "python_env.yaml"}
            mlflow.pyfunc.add_to_model(description, LOADER, **environments)
        description.add_flavor(FLAVOR, **own)
        packages, python = requirements_of(self.file, self.code), platform.python_version()
        pip = {"build_dependencies": ["pip"], "dependencies": ["-r requirements.txt"]}
        conda = [f"python={python}", "pip", {"pip": packages}]
        texts = {
            DESCRIPTION_FILE: description.to_yaml(),
            DATASETS_FILE: origins_to_json(origins),
            "requirements.txt": "".join(f"{line}\n" for line in packages),
            "python_env.yaml": yaml.safe_dump({"python": python, **pip}),
            "conda.yaml": yaml.safe_dump(
                {"name": "mlflow-env", "channels": ["conda-forge"], "dependencies": conda}
            ),
        }
        files = {name: text.encode() for name, text in texts.items()} | {MODEL_FILE: self.file}
        return files | ({CODE_FILE: self.code} if self.code else {})


def check_description(path: Path, name: str) -> Any:
    """Reads an `MLmodel` file, and returns it if the model is one that this version can open."""
    store.load_mlflow()
    from mlflow.models import Model

    description = Model.load(str(path))
    if FLAVOR not in description.flavors:
        raise ModelError(
            f"{name} was not stored by orcalike. It has the flavours "
            f"{listing(description.flavors)}; open it with MLflow."
        )
    if (version := description.flavors[FLAVOR]["format_version"]) > FORMAT_VERSION:
        raise ModelError(too_new(name, version, FORMAT_VERSION))
    return description


def _signature(columns: ServedColumns) -> Any:
    from mlflow.models import ModelSignature
    from mlflow.types.schema import ColSpec, Schema

    optional = columns.raw.optional
    inputs = [
        ColSpec(_input_type(field, columns), field.name, required=field.name not in optional)
        for field in columns.raw.schema
    ]
    outputs = [ColSpec(_mlflow_type(x.type), x.name) for x in columns.results]
    return ModelSignature(Schema(inputs), Schema(outputs))


def _input_type(field: pa.Field, columns: ServedColumns) -> Any:
    """MLflow's server casts a request to these types, so none may change or refuse a value."""
    from mlflow.types.schema import AnyType, Array, DataType

    raw, kind = columns.raw, field.type
    read_by_transform = raw.transform.reads if raw.transform else ()
    may_be_missing = field.name in columns.filled or field.name in read_by_transform
    if field.name in raw.optional or (pa.types.is_integer(kind) and may_be_missing):
        return AnyType()
    if is_list(kind):
        return Array(AnyType())
    if pa.types.is_integer(kind):
        return DataType.double if field.name in columns.reals else DataType.long
    return DataType.double if pa.types.is_floating(kind) else _mlflow_type(kind)


def _mlflow_type(arrow_type: pa.DataType) -> Any:
    from mlflow.types.schema import AnyType, Array, DataType

    if pa.types.is_dictionary(arrow_type):
        return _mlflow_type(arrow_type.value_type)
    if is_list(arrow_type):
        return Array(_mlflow_type(arrow_type.value_type))
    if pa.types.is_timestamp(arrow_type) or pa.types.is_date(arrow_type):
        return DataType.datetime
    if (kind := kind_of(arrow_type)) is None or is_nested(arrow_type) or is_time(arrow_type):
        return AnyType()
    if pa.types.is_boolean(arrow_type):
        return DataType.boolean
    if pa.types.is_integer(arrow_type):
        return DataType.integer if arrow_type == pa.int32() else DataType.long
    if kind == "text":
        return DataType.binary if "binary" in str(arrow_type) else DataType.string
    return DataType.float if arrow_type == pa.float32() else DataType.double
