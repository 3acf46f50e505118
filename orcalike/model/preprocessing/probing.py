"""Cuts out of a model's forward pass the part that leads to its preprocessing layers."""

import contextlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from orcalike.errors import ModelError
from orcalike.model.preprocessing.layers import Adaptable, with_dummy_state
from orcalike.model.preprocessing.preprocessor import preprocessed
from orcalike.patches.keras.api import keras_api_of
from orcalike.patches.tools import overriding
from orcalike.utils.lazy_tf import Model, tf
from orcalike.utils.nests import layout_of, leaves, map_leaves

_RESHAPING = frozenset({"Identity", "Reshape", "ExpandDims", "Squeeze"})
_KEEPING_VALUES = _RESHAPING | {"Cast", "RaggedTensorToTensor", "StridedSlice", "Pad", "PadV2"}


@dataclass(frozen=True)
class IndexLimit:
    """How many different indices the layer after a preprocessing layer can take."""

    size: int
    layer: str
    argument: str


class Probe:
    """Traces the model once, noting what goes into each target and where its output goes.

    Attributes:
        ready: The targets whose input passes through no other target.
        waiting: The others that the model calls.
    """

    def __init__(self, model: Model, spec: Any, targets: Mapping[int, Adaptable]) -> None:
        self._targets = targets
        self._taps: dict[int, list[Any]] = {}
        self._makers: dict[Any, int] = {}
        self._takers: list[tuple[Any, IndexLimit]] = []
        api = keras_api_of(model)
        layout = layout_of(spec)

        def forward(*inputs: Any) -> None:
            self._inputs = inputs
            batch = preprocessed(model, (map_leaves(inputs.__getitem__, layout),))
            api.traceable(model.predict_step)(batch[:1])

        with contextlib.ExitStack() as stack:
            stack.enter_context(with_dummy_state(model))
            for number, target in targets.items():
                stack.enter_context(overriding(target.layer, "call", self._tapped(number)))
            kinds = api.keras.layers.Embedding, api.keras.layers.CategoryEncoding
            for layer in (x for x in api.layers(model) if isinstance(x, kinds)):
                stack.enter_context(overriding(layer, "call", self._watched(layer)))
            self._traced = tf.compat.v1.wrap_function(forward, leaves(spec))

        for number, taps in self._taps.items():
            if any(part.graph is not self._traced.graph for part in _parts(taps)):
                raise ModelError(
                    f"The {targets[number].title} is called inside a loop, a condition or a "
                    "`tf.function`, where its input cannot be watched. Call it outside, or call "
                    "its own `adapt` in `model_creator`."
                )
        self.waiting = [n for n, taps in self._taps.items() if _upstream(taps) & set(self._makers)]
        self.ready = [number for number in sorted(self._taps) if number not in self.waiting]
        if self.waiting and not self.ready:
            raise ModelError(
                f"The {targets[self.waiting[0]].title} gets its own output as input, so it cannot "
                "be adapted. Use a new layer for each place."
            )

    def plain_input(self, number: int) -> int | None:
        """The model's input whose values are all that this target gets, if there is one."""
        taps = self._taps[number]
        if len(taps) > 1 or not isinstance(taps[0], tf.Tensor):
            return None
        tensor = taps[0]
        while tensor.op.type in _RESHAPING:
            tensor = tensor.op.inputs[0]
        return next((n for n, given in enumerate(self._inputs) if given is tensor), None)

    def inputs_of(self, numbers: list[int]) -> Callable[[Callable[[int], Any]], list[list[Any]]]:
        """A function that gets the model's inputs by number, and gives what each target sees."""
        if not numbers:
            return lambda _: []
        taps = [self._taps[number] for number in numbers]
        sources = _upstream(taps)
        needed = [n for n, x in enumerate(self._inputs) if any(p.op in sources for p in _parts(x))]
        pruned = self._traced.prune(_parts([self._inputs[n] for n in needed]), taps)
        return lambda get: pruned(*_parts([get(n) for n in needed]))

    def index_limit_after(self, number: int) -> IndexLimit | None:
        own = {operation for operation, maker in self._makers.items() if maker == number}
        limits = [limit for x, limit in self._takers if _upstream(x, _KEEPING_VALUES, own) & own]
        return min(limits, key=lambda limit: limit.size, default=None)

    def out_of_range(self) -> Callable[[Any, int], np.ndarray]:
        """A function that marks the rows of a batch whose indices an Embedding does not have."""
        takers = [
            (x, limit.size)
            for x, limit in self._takers
            if limit.layer.startswith("Embedding ")
            and getattr(x, "graph", None) is self._traced.graph
        ]
        indices: Any = takers and self._traced.prune(_parts(self._inputs), [x for x, _ in takers])

        def marked(x: Any, rows: int) -> np.ndarray:
            marks = np.zeros(rows, bool)
            for tensor, (_, size) in zip(
                indices(*_parts(leaves(x))) if takers else (), takers, strict=True
            ):
                values = np.trunc(tensor.numpy())
                if values.shape[:1] == (rows,):
                    # Keras 3 counts a negative one from the end.
                    marks |= ((values >= size) | (values < -size)).reshape(rows, -1).any(axis=1)
            return marks

        return marked

    def _tapped(self, number: int) -> Callable[..., Any]:
        call = self._targets[number].layer.call

        def mark(tensor: Any) -> Any:
            marked = tf.identity(tensor)
            self._makers[marked.op] = number
            return marked

        @tf.autograph.experimental.do_not_convert
        def tapped(inputs: Any) -> Any:
            self._taps.setdefault(number, []).append(inputs)
            return tf.nest.map_structure(mark, call(inputs), expand_composites=True)

        return tapped

    def _watched(self, layer: Any) -> Callable[..., Any]:
        call = layer.call
        argument = "input_dim" if hasattr(layer, "input_dim") else "num_tokens"
        title = f"{type(layer).__name__} {layer.name!r}"
        limit = IndexLimit(getattr(layer, argument), title, argument)

        @tf.autograph.experimental.do_not_convert
        def watched(inputs: Any, *args: Any, **kwargs: Any) -> Any:
            self._takers.append((inputs, limit))
            return call(inputs, *args, **kwargs)

        return watched


def _parts(tensors: Any) -> list[Any]:
    return tf.nest.flatten(tensors, expand_composites=True)


def _upstream(
    tensors: Any, through: Iterable[str] | None = None, stops: Iterable[Any] = ()
) -> set[Any]:
    """The operations that these tensors come from, by way of any or of the given kinds."""
    found = set()
    todo = [part.op for part in _parts(tensors)]
    while todo:
        operation = todo.pop()
        if operation not in found:
            found.add(operation)
            if operation not in stops and (through is None or operation.type in through):
                todo += [tensor.op for tensor in operation.inputs] + operation.control_inputs
    return found
