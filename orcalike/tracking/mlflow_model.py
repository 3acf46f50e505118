"""A model as the directory that MLflow stores, registers and serves."""

import platform
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa

from orcalike.data.columns.raw_columns import RawColumns
from orcalike.data.columns.types import is_list, is_vector, kind_of
from orcalike.datasets.lineage import origins_to_json
from orcalike.datasets.reference import Origin
from orcalike.errors import ModelError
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
    """What a served model takes and gives. `filled` are the columns in `fill_nulls`."""

    features: dict[str, list[str]]
    raw: RawColumns
    results: pa.Schema
    filled: frozenset[str]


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
            mlflow.pyfunc.add_to_model(description, "orcalike.pyfunc", **environments)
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
    from mlflow.types.schema import AnyType, ColSpec, Schema

    raw, inputs = columns.raw, []
    may_be_missing = columns.filled.union(raw.transform.reads if raw.transform else ())
    for field in raw.schema:
        # pandas holds integers as floats once one is missing, and MLflow would refuse either form.
        is_either = pa.types.is_integer(field.type) and field.name in may_be_missing
        is_optional = field.name in raw.optional  # which `spark_udf` fills with NaN if it is absent
        kind = AnyType() if is_either or is_optional else _mlflow_type(field.type, widened=True)
        inputs.append(ColSpec(kind, field.name, required=not is_optional))
    outputs = [ColSpec(_mlflow_type(x.type, widened=False), x.name) for x in columns.results]
    return ModelSignature(Schema(inputs), Schema(outputs))


def _mlflow_type(arrow_type: pa.DataType, *, widened: bool) -> Any:
    """MLflow lets a narrow number into a wide column, but not the other way round."""
    from mlflow.types.schema import AnyType, Array, DataType

    if is_vector(arrow_type):
        return Array(DataType.double)
    if isinstance(arrow_type, pa.BaseExtensionType):
        return AnyType()
    if pa.types.is_dictionary(arrow_type):
        return _mlflow_type(arrow_type.value_type, widened=widened)
    if is_list(arrow_type):
        return Array(_mlflow_type(arrow_type.value_type, widened=widened))
    if pa.types.is_boolean(arrow_type):
        return DataType.boolean
    if pa.types.is_timestamp(arrow_type) or pa.types.is_date(arrow_type):
        return DataType.datetime
    if pa.types.is_integer(arrow_type):
        return DataType.integer if arrow_type == pa.int32() and not widened else DataType.long
    if (kind := kind_of(arrow_type)) == "text":
        return DataType.binary if "binary" in str(arrow_type) else DataType.string
    if kind is None:
        return AnyType()
    return DataType.float if arrow_type == pa.float32() and not widened else DataType.double
