"""One pass of `adapt` on a worker: what its share of the rows shows each preprocessing layer."""

from typing import Any

import numpy as np
import pyarrow as pa

from orcalike.data.batches.creators.feed import CreatorFeed
from orcalike.model.inspection import only_trains
from orcalike.model.preprocessing.layers import Adaptable, adaptable_layers, holds_text
from orcalike.model.preprocessing.probing import Probe
from orcalike.model.preprocessing.statistics import Moments, Quantiles
from orcalike.protocol.commands import Adapt, AdaptResult, BestTerms, MergeTerms
from orcalike.protocol.events import DriverLink
from orcalike.utils.lazy_tf import tf
from orcalike.worker.loops.eval_loop import check_ends
from orcalike.worker.loops.term_counting import TermCounting, best_terms, keep_within
from orcalike.worker.replica import Replica

_FINER_THAN_ASKED = 40


def summarize(task: Adapt, replica: Replica, driver: DriverLink) -> AdaptResult:
    group = replica.communicator
    reader = task.data.open(group, replica.factory.seed, 0)
    check_ends(reader, task.max_rows, task.data.argument, "max_rows")
    if isinstance(task.data, CreatorFeed):  # for a table, the driver has built and checked it
        replica.build(reader, driver)
    if not task.targets or only_trains(replica.model):
        return AdaptResult()
    layers = adaptable_layers(replica.model)
    probe = Probe(replica.model, reader.scan_spec[0], {n: layers[n] for n in task.targets})
    ready = {number: layers[number] for number in probe.ready}
    summaries = {number: _summary_for(target, driver) for number, target in ready.items()}
    countings = {n: one for n, one in summaries.items() if isinstance(one, TermCounting)}

    # A column that goes straight into a lookup is counted in Arrow, and never becomes a tensor.
    straight = {
        number: column
        for number in countings
        if ready[number].layer.output_mode != "tf_idf"
        and (column := probe.plain_input(number)) is not None
        and reader.has_plain_values(column)
    }
    computed = [number for number in ready if number not in straight]
    compute = probe.inputs_of(computed)
    rows = 0
    for batch in reader.scan(task.max_rows) if ready else ():
        rows += batch.rows
        for number, column in straight.items():
            summaries[number].add(_as_terms(batch.values(column), ready[number]))
        for number, calls in zip(computed, compute(batch.tensor), strict=True):
            for seen in calls:
                _add(summaries[number], ready[number], seen)
        keep_within(list(countings.values()), task.max_terms)
        driver.check_wanted()

    # All workers must split a layer's terms alike, so that each term has one bucket.
    _, *sizes = group.sum([0, *(one.size_in_all for one in countings.values())], "count terms")
    return AdaptResult(
        summaries={number: one for number, one in summaries.items() if number not in countings},
        terms={
            number: one.hand_over(split=bool(size > task.max_terms / 2))
            for (number, one), size in zip(countings.items(), sizes, strict=True)
        },
        index_limits={number: probe.index_limit_after(number) for number in ready},
        waiting=probe.waiting,
        rows=rows,
    )


def merge_terms(task: MergeTerms, replica: Replica) -> dict[int, BestTerms]:
    """Adds up this worker's buckets, and returns their most frequent terms."""
    layers = adaptable_layers(replica.model)
    group = replica.communicator
    best = {}
    for turn, (number, buckets) in enumerate(task.terms.items()):
        own = [buckets[n] for n in sorted(buckets) if (n + turn) % group.size == group.rank]
        best[number] = best_terms(own, layers[number], only_new=task.only_new)
    return best


def _summary_for(target: Adaptable, driver: DriverLink) -> Any:
    if target.kind == "terms":
        return TermCounting(driver.put)
    if target.kind == "moments":
        return Moments()
    return Quantiles(int(_FINER_THAN_ASKED * max(1 / target.layer.epsilon, target.layer.num_bins)))


def _add(summary: Any, target: Adaptable, seen: Any) -> None:
    if target.kind == "moments":
        summary.add(seen.numpy(), target.reduced_axes)
        return
    if isinstance(seen, tf.SparseTensor):
        values = seen.values.numpy()
        rows = seen.indices.numpy()[:, 0]
    elif isinstance(seen, tf.RaggedTensor):
        flat = seen.merge_dims(1, -1)
        values = flat.values.numpy()
        rows = flat.value_rowids().numpy()
    else:
        array = np.atleast_1d(seen.numpy())
        values = array.ravel()
        rows = np.arange(len(array)).repeat(array[:1].size)
    if target.kind == "quantiles":
        summary.add(values)
    else:
        terms = _as_terms(pa.array(values), target)
        summary.add(terms, rows if target.layer.output_mode == "tf_idf" else None)


def _as_terms(values: pa.Array, target: Adaptable) -> pa.Array:
    return values.cast(pa.large_binary() if holds_text(target.layer) else pa.int64(), safe=False)
