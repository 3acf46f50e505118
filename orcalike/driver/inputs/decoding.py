"""For `on_invalid="skip"`: lets a model that decodes its own input try each row beforehand."""

import functools
import re
import uuid
from collections.abc import Callable

from orcalike.data.blocks import BlockStore, fetch
from orcalike.data.columns.mapping import Binding
from orcalike.data.columns.packing import Packed
from orcalike.driver.models.store import ModelStore
from orcalike.inference.predictor import Predictor, built_model
from orcalike.model.inspection import only_trains, operations_of
from orcalike.model.preprocessing.layers import with_dummy_state
from orcalike.model.signature import Signature
from orcalike.utils.lazy_tf import Model

_DECODES = re.compile("Decode|Parse|StringToNumber|ReadFile")


def decoder_of(
    store: ModelStore, binding: Binding, blocks: BlockStore
) -> Callable[[Packed], object] | None:
    """Returns `None` for any other model, which is spared that pass."""
    inputs = binding.only_inputs()
    has_bytes = any(mapping.dtype == "string" for mapping in inputs.mappings)
    if not has_bytes or not store.probed(_decodes):
        return None
    state = store.state.without_dynamic_rows()
    predictor = Predictor(
        version=uuid.uuid4().hex,  # since its graphs may hold layers that are not adapted yet
        fetch_model=functools.partial(fetch, blocks.put((store.code, state)), "the model"),
        answers=None,
        binding=inputs,
        outputs=store.signature().outputs,
        classes={},
        transform=None,
        batch_size=store.remembered.batch_size,
        padded_lengths=store.remembered.padded_lengths,
        is_stateful=False,
        use_gpu=False,
    )
    return functools.partial(_run, predictor)


def _decodes(model: Model, signature: Signature) -> bool:
    operations = () if only_trains(model) else operations_of(model, signature.inputs)
    return any(map(_DECODES.match, operations))


def _run(predictor: Predictor, rows: Packed) -> None:
    count = len(predictor.binding.mappings)
    with with_dummy_state(built_model(predictor)[0]):
        predictor.outputs_for((rows[0].select(range(count)), rows[1][:count]))
