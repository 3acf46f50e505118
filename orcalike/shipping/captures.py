"""Recognises what cannot be serialized for the workers, and finds the variable that holds it."""

import collections
import contextlib
import functools
import inspect
import types
from collections.abc import Callable, Iterator
from typing import Any

from orcalike.errors import ShippingError
from orcalike.patches.spark import DATAFRAME_MODULES, SESSION_MODULES
from orcalike.utils.checks import global_names, is_instance

_DATA_CREATOR = """Build it on the workers, inside a function, and pass the function as the data:

    def data_creator(config, batch_size):
        dataset = tf.data.Dataset.from_tensor_slices((x, y))  # x, y: NumPy arrays, or read files
        return dataset.batch(batch_size)

    est.fit(data_creator, epochs=5, batch_size=32)"""

_MODEL_CREATOR = """Build it on the workers, inside the creator (in a callback, use `self.model`):

    def model_creator(config):
        model = keras.Sequential([...])  # or keras.models.load_model(path)
        model.compile(optimizer="adam", loss="mse")
        return model

    est = Estimator.from_keras(model_creator)"""

_TENSOR = f"Keep a NumPy array instead (`.numpy()`), or make the tensor later. {_DATA_CREATOR}"

_VARIABLE = """Create it inside `model_creator`, and keep it in an attribute of the model, such as
`model.beta`. A callback then reaches it as `self.model.beta`, and its value lasts."""

_SPARK = """Spark works on the driver only. Pass the DataFrame itself, `est.fit(df)`, and collect
what else is needed into plain values first; or read files in a creator, without Spark:

    def data_creator(config, batch_size):
        return tf.data.TFRecordDataset(config["files"]).map(parse).batch(batch_size)"""

# Module, class, the user's word for it, the remedy. Nothing is imported for the check:
# an instance can only exist where its module is loaded.
_UNSERIALIZABLE = (
    ("tensorflow", "data.Dataset", "a tf.data.Dataset", _DATA_CREATOR),
    ("tensorflow", "data.Iterator", "a tf.data iterator", _DATA_CREATOR),
    *(
        ("tensorflow", name, "a tensor", _TENSOR)
        for name in ("Tensor", "RaggedTensor", "SparseTensor")
    ),
    ("tensorflow", "Variable", "a variable", _VARIABLE),
    *(
        (package, name, what, _MODEL_CREATOR)
        for package in ("keras", "tf_keras")
        for name, what in (("Model", "a Keras model"), ("optimizers.Optimizer", "an optimizer"))
    ),
    ("keras", "Variable", "a variable", _VARIABLE),
    *((module, "SparkSession", "a SparkSession", _SPARK) for module in SESSION_MODULES),
    *((module, "DataFrame", "a Spark DataFrame", _SPARK) for module in DATAFRAME_MODULES),
    ("pyspark", "SparkContext", "a SparkContext", _SPARK),
    ("orcalike.cluster.context", "Context", "the orcalike context, with its SparkSession,", _SPARK),
)
_MAX_VISITED = 200_000


def describe_unserializable(value: object) -> tuple[str, str] | None:
    """Returns what `value` is and what to write instead, or `None` if it can be sent."""
    for module_name, class_path, what, remedy in _UNSERIALIZABLE:
        if is_instance(value, module_name, class_path):
            return what, remedy
    # A shared layer would tie every copy of the model to the same weights.
    if is_instance(value, "keras", "Layer") and getattr(value, "trainable_weights", None):
        return "a Keras layer with weights", _MODEL_CREATOR
    return None


def refuse_unserializable(value: object, argument: str) -> None:
    advice = describe_unserializable(value)
    if advice is not None:
        what, remedy = advice
        variable = _name_in_caller(value)
        subject = f"`{variable}`, passed as `{argument}`," if variable else f"`{argument}`"
        raise ShippingError(f"{subject} is {what} and cannot be sent to the workers. {remedy}")


def _name_in_caller(value: object) -> str | None:
    """The variable that holds `value` in the nearest frame outside this package."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_globals.get("__name__", "").startswith("orcalike."):
        frame = frame.f_back
    variables = {**frame.f_globals, **frame.f_locals} if frame is not None else {}
    return next((name for name, held in variables.items() if held is value), None)


def find_path(root: object, target: object) -> str | None:
    """The shortest expression that leads from `root` to `target`, such as `config['data']`."""
    return next((path for path, value in reachable([("", root)]) if value is target), None)


def reachable(
    roots: list[tuple[str, object]], looks_inside: Callable[[object], bool] = lambda _: True
) -> Iterator[tuple[str, object]]:
    """Each object that the named roots hold or refer to, nearest first, with its expression."""
    queue = collections.deque(roots)
    seen = {id(root): root for _, root in roots}
    while queue and len(seen) < _MAX_VISITED:
        path, value = queue.popleft()
        yield path, value
        for child_path, child in _references(path, value) if looks_inside(value) else ():
            if id(child) not in seen:
                seen[id(child)] = child
                queue.append((child_path, child))


def _references(path: str, value: Any) -> Iterator[tuple[str, object]]:
    if isinstance(value, types.ModuleType) or describe_unserializable(value):
        return
    if isinstance(value, types.FunctionType):
        yield from _function_references(value)
    elif isinstance(value, types.MethodType):
        yield from (("self", value.__self__), (path, value.__func__))
    elif isinstance(value, functools.partial):
        yield from ((path, value.func), ("args", value.args), *value.keywords.items())
    elif isinstance(value, dict):
        yield from ((f"{path}[{key!r}]", item) for key, item in value.items())
    elif isinstance(value, list | tuple):
        yield from ((f"{path}[{index}]", item) for index, item in enumerate(value))
    elif isinstance(attributes := getattr(value, "__dict__", None), dict | types.MappingProxyType):
        owner = path or (value if isinstance(value, type) else type(value)).__name__
        yield from ((f"{owner}.{name}", item) for name, item in attributes.items())
        yield owner, type(value)


def _function_references(function: types.FunctionType) -> Iterator[tuple[str, object]]:
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # a cell that is not filled yet
            yield name, cell.cell_contents
    for name in global_names(function.__code__):
        if name in function.__globals__:
            yield name, function.__globals__[name]
    for name, parameter in inspect.signature(function, follow_wrapped=False).parameters.items():
        yield name, parameter.default
