"""What a model takes and gives, as plain data that needs no TensorFlow."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from orcalike.utils.nests import map_leaves

Shape = tuple[int | None, ...]
# What an output's loss wants: labels shaped like the output, class numbers, whatever a custom
# loss makes of them, or nothing because the output has no loss.
LabelKind = Literal["like_output", "class_index", "any", "none"]


@dataclass(frozen=True, kw_only=True)
class TensorSpec:
    """One tensor that goes into or comes out of a model.

    Attributes:
        shape: The shape of one row.
        length_of: For an output, the input whose rows are as long as its own, if they vary.
        stacks_channels: False for an input that was stored when its columns were always joined end
            to end. The model has learned them that way.
    """

    name: str
    dtype: str
    shape: Shape
    ragged: bool = False
    sparse: bool = False
    labels: LabelKind = "none"
    length_of: str | None = None
    stacks_channels: bool = True

    @property
    def column_dtype(self) -> str:
        """NumPy and Arrow have no bfloat16; the model casts its input."""
        return "float32" if self.dtype == "bfloat16" else self.dtype


@dataclass(frozen=True)
class TensorSpecs:
    """Tensor specs, and the lists and dicts in which the model arranges them."""

    items: tuple[TensorSpec, ...]
    layout: Any  # the arrangement, with an index into `items` at each leaf
    rest: "TensorSpecs | None" = None  # what follows the inputs in a batch, if a step builds them

    def arrange(self, values: Sequence[Any]) -> Any:
        return map_leaves(values.__getitem__, self.layout)

    def describe(self) -> str:
        return " and ".join(f"{spec.dtype} rows of shape {spec.shape}" for spec in self.items)

    def to_json(self) -> dict[str, Any]:
        items = list(map(dataclasses.asdict, self.items))
        rest = self.rest and self.rest.to_json()
        return {"items": items, "layout": self.layout, "rest": rest}

    @classmethod
    def from_json(cls, saved: Mapping[str, Any]) -> "TensorSpecs":
        items = (
            TensorSpec(**{"stacks_channels": False} | spec | {"shape": tuple(spec["shape"])})
            for spec in saved["items"]
        )
        rest = saved.get("rest")
        return cls(tuple(items), saved["layout"], rest and cls.from_json(rest))

    def with_each(self, change: Callable[[TensorSpec], TensorSpec]) -> "TensorSpecs":
        return dataclasses.replace(self, items=tuple(map(change, self.items)))

    def with_scalars_as_columns(self) -> "TensorSpecs":
        """Gives `(batch, 1)` for `(batch,)`."""
        return self.with_each(lambda spec: dataclasses.replace(spec, shape=spec.shape or (1,)))


@dataclass(frozen=True)
class Signature:
    """A model's inputs and outputs, and what its losses need."""

    inputs: TensorSpecs
    outputs: TensorSpecs
    needs_labels: bool
    logits: tuple[str, ...] = ()  # the outputs that a loss reads as scores around zero
    id_places: Mapping[str, tuple[int, ...]] = dataclasses.field(default_factory=dict)  # by input
    exclusive: tuple[str, ...] = ()  # the outputs whose units compete, as a softmax's do
    by_unit: tuple[str, ...] = ()  # those whose loss is a mean of one term for each unit
    binary: tuple[str, ...] = ()  # those whose loss takes each unit for a yes or a no
