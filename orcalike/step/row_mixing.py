"""Tells from its graph whether a loss or a metric treats each row by itself.

Values alone could not tell. An F1 score is zero on every share until the model has learned
something, and a loss that skips missing labels is a plain mean until one is missing. So the
function is traced, and never run, on a number of rows that no other axis has. An operation that
mixes rows shows in the shape of its result.
"""

import contextlib
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from typing import Any, Literal

from orcalike.patches.keras.api import KerasApi
from orcalike.patches.keras.keras3 import is_of_keras
from orcalike.patches.keras.layers import mask_of
from orcalike.patches.tensorflow import new_graph
from orcalike.patches.tools import overriding
from orcalike.utils.context_variables import holding
from orcalike.utils.lazy_tf import Tensor, tf
from orcalike.utils.nests import leaves, map_leaves

# What a tensor holds: values of single rows, their plain mean, or anything else.
Content = Literal["rows", "mean", "mixed"]
# What losses must get from all workers. Those that only their reduction keeps from adding up, as a
# mask does, need just the value of each row, which is far smaller than an output.
LossNeeds = Literal["nothing", "values", "outputs"]

_ROWS = 1009
_OPEN_LENGTH = 7
_MEAN_REDUCTIONS = ("auto", "mean", "sum_over_batch_size")
_READING_SHAPES = frozenset({"Shape", "ShapeN", "Size", "Rank", "ZerosLike", "OnesLike"})
_LINEAR = frozenset({"Identity", "Cast", "Neg", "AddV2", "AddN", "Sub"})
_ALONG_THE_LAST_AXIS = frozenset({"Softmax", "LogSoftmax", "TopKV2"})
# These keep a shape but may move values between rows, or hide what they do.
_OPAQUE = frozenset(
    """
    Cumprod Cumsum CumulativeLogsumexp EagerPyFunc If PartitionedCall PyFunc PyFuncStateless
    RandomShuffle ReverseV2 Roll StatefulPartitionedCall StatelessIf StatelessWhile While
    """.split()  # noqa: SIM905
)
_is_probe = ContextVar("is_probe", default=False)


def what_losses_need(api: KerasApi, container: Any, arguments: Any) -> LossNeeds:
    """Of the compiled losses, called with `(args, kwargs)`."""
    calls = _traced_calls(container, arguments, lambda: api.loss_objects(container), "call")
    if calls is None or not all(is_of_keras(type(x).__call__) for x in api.loss_objects(container)):
        return "outputs"
    args, kwargs = arguments
    is_weighted = bool(leaves([args[2:3], kwargs.get("sample_weight")]))
    is_masked = any(mask_of(tensor) is not None for tensor in leaves(arguments))

    def adds_up(loss: Any, result: Any, content: Content) -> bool:
        is_mean = loss.reduction in _MEAN_REDUCTIONS
        is_mean |= loss.reduction == "mean_with_sample_weight" and not is_weighted
        if content == "rows":
            return (is_mean or loss.reduction == "sum") and mask_of(result) is None
        return content == "mean" and is_mean and not is_weighted

    if not is_masked and all(adds_up(*call) for call in calls):
        return "nothing"
    return "values" if all(content == "rows" for *_, content in calls) else "outputs"


def metrics_mix_rows(api: KerasApi, container: Any, update: Any, arguments: Any) -> bool:
    """Whether the state of any compiled metric may be other than a sum over rows."""

    def wrappers() -> list[Any]:
        return [metric for metric in container.metrics if api.wraps_function(metric)]

    calls = _traced_calls(update, arguments, wrappers, api.metric_function)
    if calls is None or any(content != "rows" for *_, content in calls):
        return True
    return not all(is_of_keras(type(metric).update_state) for metric in container.metrics)


def is_probe() -> bool:
    """Whether the caller runs on no real rows, only to show what it does."""
    return _is_probe.get()


def probing() -> contextlib.AbstractContextManager[None]:
    return holding(_is_probe, True)


def _traced_calls(
    function: Callable[..., Any], arguments: Any, owners: Callable[[], list[Any]], method: str
) -> list[tuple[Any, Any, Content]] | None:
    """What each owner's method returns while `function` is traced, or `None` if it cannot be."""
    if any(isinstance(x, tf.RaggedTensor | tf.SparseTensor) for x in leaves(arguments)):
        return None
    calls: list[tuple[Any, Any, Content]] = []

    def watched(owner: Any) -> Callable[..., Any]:
        call = getattr(owner, method)

        @tf.autograph.experimental.do_not_convert
        def watching(y_true: Any, y_pred: Any, **options: Any) -> Any:
            result = call(y_true, y_pred, **options)
            calls.append((owner, result, content_of(result, leaves([y_true, y_pred]))))
            return result

        return watching

    with tf.init_scope(), new_graph("row_mixing").as_default(), probing():
        try:
            args, kwargs = map_leaves(_placeholder, arguments)
            if not owners():  # Keras makes them at the first call
                function(*args, **kwargs)
            with contextlib.ExitStack() as stack:
                for owner in {id(owner): owner for owner in owners()}.values():
                    stack.enter_context(overriding(owner, method, watched(owner)))
                function(*args, **kwargs)
        except Exception:  # it needs real values or sizes; a real fault shows in the step
            return None
    return calls


def _placeholder(value: Any) -> Any:
    if not isinstance(value, tf.Tensor):
        return value
    shape = [_OPEN_LENGTH if size is None else size for size in value.shape]
    return tf.compat.v1.placeholder(value.dtype, shape and [_ROWS, *shape[1:]])


def content_of(result: Tensor, inputs: Iterable[Tensor]) -> Content:
    if not isinstance(result, tf.Tensor):
        return "mixed"
    known: dict[str, Content] = {tensor.name: "rows" for tensor in inputs}
    for operation in result.graph.get_operations():  # each comes after its inputs
        given = [known.get(tensor.name) for tensor in operation.inputs]
        if any(given) and operation.type not in _READING_SHAPES:
            for output in operation.outputs:
                known.setdefault(output.name, _content_after(operation, given, output))
    return known.get(result.name, "mixed")


def _content_after(operation: Any, given: list[Content | None], output: Tensor) -> Content:
    kind = operation.type
    contents = set(filter(None, given))
    if contents == {"mean"}:
        scales = (kind == "Mul" and None in given) or (kind == "RealDiv" and given[1] is None)
        return "mean" if kind in _LINEAR or scales else "mixed"
    if contents != {"rows"} or kind in _OPAQUE or output.shape.rank is None:
        return "mixed"
    if output.shape.rank == 0:
        return "mean" if kind == "Mean" else "mixed"
    picks_rows = kind == "GatherV2" and all(given[:2]) and not operation.get_attr("batch_dims")
    if picks_rows or (kind in _ALONG_THE_LAST_AXIS and output.shape.rank == 1):
        return "mixed"
    first, *others = output.shape
    has_rows = first and first % _ROWS == 0 and first % _ROWS**2
    return "rows" if has_rows and all(n is None or n % _ROWS for n in others) else "mixed"
