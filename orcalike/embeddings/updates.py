"""Lets a Keras optimizer update only the rows of a table that a batch has used."""

from typing import Any, NamedTuple, NoReturn

from orcalike.embeddings import fused
from orcalike.embeddings.access import Access, Slices, Table, current_access
from orcalike.embeddings.dynamic import DynamicTable, dynamic_table_of
from orcalike.embeddings.marked import MarkedRows
from orcalike.embeddings.plain import PlainTable, PlainTables
from orcalike.errors import ModelError
from orcalike.patches.keras import row_updates
from orcalike.patches.keras.layers import tf_variable_of
from orcalike.utils.lazy_tf import Tensor, Variable, tf

# With so few, sending each other the new rows takes longer than a fused update of them all.
_MOST_WORKERS_TO_REPEAT = 4


def install() -> None:
    """From now on, Keras's optimizers hand over the gradients of tables. Others stay theirs."""
    row_updates.divert(_is_updated_by_rows, _update)


def table_for(access: Access, optimizer: Any, weight: Variable, gradient: Tensor) -> Table | None:
    """Returns the weight's table if this optimizer will update that by rows."""
    dynamic = dynamic_table_of(weight)
    is_sparse = isinstance(gradient, tf.IndexedSlices)
    if dynamic is not None:
        _check_can_train(dynamic, optimizer, is_sparse=is_sparse)
        return dynamic
    plain = access.plain.of(weight)
    is_chosen = plain is not None and is_sparse and is_by_rows(access.plain, optimizer, weight)
    return plain if is_chosen else None


def is_by_rows(tables: PlainTables, optimizer: Any, weight: Variable) -> bool:
    """For one of these tables, if its gradient is sparse."""
    obstacle = row_updates.obstacle_to_rows(optimizer)
    if obstacle and tables.is_lazy:
        raise ModelError(f"`lazy_embeddings=True` does not work with {obstacle}")
    return not obstacle and (tables.is_lazy or row_updates.leaves_unused_rows(optimizer, weight))


def _is_updated_by_rows(optimizer: Any, weight: Variable, gradient: Tensor) -> bool:
    return table_for(current_access(), optimizer, weight, gradient) is not None


def _check_can_train(table: DynamicTable, optimizer: Any, *, is_sparse: bool) -> None:
    def refuse(reason: str) -> NoReturn:
        raise ModelError(f"The DynamicEmbedding {table.name!r} cannot be trained with {reason}")

    obstacle = row_updates.obstacle_to_rows(optimizer)
    if obstacle:
        refuse(obstacle)
    if optimizer.use_ema:
        refuse("`use_ema`. Turn that off in the optimizer.")
    if not is_sparse:
        refuse(
            "a dense gradient. Pass its `tf.IndexedSlices` on as they are, put no penalty on its "
            "weight, and call the layer outside `tf.cond` and `tf.while_loop`."
        )
    if not table.has_learned:
        refuse("calls that add no ids. Pass `training=True` to it, or to the model.")


def _update(optimizer: Any, weights: list[Variable], gradients: list[Tensor], rate: Tensor) -> None:
    access = current_access()
    repeated: list[Slices] = []
    divided: list[Slices] = []
    for weight, gradient in zip(weights, gradients, strict=True):
        table = table_for(access, optimizer, weight, gradient)
        assert table is not None
        slices = Slices(table, tf.cast(gradient.indices, tf.int64), gradient.values)
        is_fused = row_updates.leaves_unused_rows(optimizer, weight)
        is_cheap = access.workers <= (_MOST_WORKERS_TO_REPEAT if is_fused else 1)
        (repeated if isinstance(table, PlainTable) and is_cheap else divided).append(slices)

    for table, indices, values in access.at_all(repeated):
        assert isinstance(table, PlainTable)
        _of_plain(optimizer, table, rate).apply(table, indices, values)
    shared: list[tuple[PlainTable, list[Variable]]] = []
    updates = []
    for table, indices, values in access.at_owners(divided):
        if isinstance(table, DynamicTable):
            slots = table.slots_for(optimizer, row_updates.slots_of(optimizer, table.anchor))
            shard = _Update(optimizer, table.anchor, [table.rows.values, *slots.values()], rate)
            every = None if access.plain.is_lazy else table.rows.index.size()
            shard.apply(table.rows, indices // table.size, values, every)
            continue
        update = _of_plain(optimizer, table, rate)
        update.apply(table, indices, values)
        places, _ = tf.unique(indices)
        shared.append((table, update.variables))
        updates.append([places, *(tf.gather(variable, places) for variable in update.variables)])
    for number, (places, *rows) in enumerate(access.from_others(updates) if updates else ()):
        table, variables = shared[number]
        table.write(places, variables, rows, is_checked=True)


class _Update(NamedTuple):
    """`weight` is what the optimizer knows, and `variables` hold the rows and their slots."""

    optimizer: Any
    weight: Variable
    variables: list[Variable]
    rate: Tensor

    def apply(
        self, store: MarkedRows, used: Tensor, values: Tensor, last: Tensor | None = None
    ) -> None:
        """With `last`, momentum and weight decay move all rows from place 1 to that one."""
        optimizer, weight, variables, rate = self
        if row_updates.leaves_unused_rows(optimizer, weight):
            store.mark(used, fused.update_in_place(optimizer, variables, used, values, rate))
            return
        places, numbers = tf.unique(used) if last is None else (tf.range(1, last + 1), used - 1)
        rows = [tf.gather(variable, places) for variable in variables]
        rows = row_updates.updated(optimizer, weight, rows, numbers, values, rate)
        store.write(places, variables, rows)


def _of_plain(optimizer: Any, table: PlainTable, rate: Tensor) -> _Update:
    slots = row_updates.slots_of(optimizer, table.weight)
    variables = list(map(tf_variable_of, [table.weight, *slots.values()]))
    return _Update(optimizer, table.weight, variables, rate)
