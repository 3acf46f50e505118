"""Finds the ids that follow from the batch alone, so that all tables can share one exchange.

A model calls its embeddings one after another, and each call would cost four collectives. A trace
shows how the ids are computed. The next trace computes them again at its start, and fetches all
their rows together.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from orcalike.utils.lazy_tf import Tensor, tf

_MOST_OPERATIONS = 200  # behind one tensor of ids


class _Operation(NamedTuple):
    """Each input is the number of a tensor: first the batch's, then the outputs so far."""

    kind: str
    attributes: tuple[tuple[str, bytes], ...]
    inputs: tuple[int, ...]
    dtypes: tuple[Any, ...]


class Recipe(NamedTuple):
    """How to compute a tensor from a batch. Equal recipes give equal values."""

    operations: tuple[_Operation, ...]
    result: int

    @classmethod
    def of(cls, tensor: Tensor, batch: Sequence[Tensor]) -> "Recipe | None":
        """Returns `None` if it needs anything else, such as a variable."""
        numbers = {given.ref(): number for number, given in enumerate(batch)}
        count = len(batch)
        operations: list[_Operation] = []
        pending = [tensor]
        while pending:
            operation = pending[-1].op
            unknown = [x for x in operation.inputs if x.ref() not in numbers]
            if pending[-1].ref() in numbers:
                pending.pop()
            elif not _is_pure(operation) or len(operations) + len(pending) > _MOST_OPERATIONS:
                return None
            elif unknown:
                pending.append(unknown[0])
            else:
                inputs = tuple(numbers[x.ref()] for x in operation.inputs)
                dtypes = tuple(x.dtype for x in operation.outputs)
                operations.append(_Operation(operation.type, _settings(operation), inputs, dtypes))
                numbers |= {x.ref(): n for n, x in enumerate(operation.outputs, count)}
                count += len(dtypes)
        return cls(tuple(operations), numbers[tensor.ref()])

    def applied(self, batch: Sequence[Tensor]) -> Tensor:
        graph = tf.compat.v1.get_default_graph()
        tensors = list(batch)
        for kind, attributes, inputs, dtypes in self.operations:
            settings = {name: tf.compat.v1.AttrValue.FromString(x) for name, x in attributes}
            arguments = [tensors[number] for number in inputs]
            tensors += graph.create_op(kind, arguments, list(dtypes), attrs=settings).outputs
        return tensors[self.result]


def _is_pure(operation: Any) -> bool:
    """What a branch or a loop takes from outside is a placeholder too."""
    values = operation.node_def.attr.values()
    calls = any(value.HasField("func") or value.list.func for value in values)
    is_python = "PyFunc" in operation.type
    return not (
        calls or is_python or operation.op_def.is_stateful or operation.type == "Placeholder"
    )


def _settings(operation: Any) -> tuple[tuple[str, bytes], ...]:
    declared = (attribute.name for attribute in operation.op_def.attr)
    return tuple((name, operation.node_def.attr[name].SerializeToString()) for name in declared)
