"""Groups, windows and mixtures beyond the memory for blocks, and after an interruption."""

import keras
import numpy as np
import pytest
import sequences
from support import assert_same_logs, assert_same_weights, estimator

from orcalike.cluster.settings import Settings
from orcalike.data.batches import keeping, materialize
from orcalike.data.batches.table_feed import TableReader
from orcalike.data.sources import in_memory
from orcalike.datasets import TabularDataset, mix, windows
from orcalike.runtime.local import blocks
from orcalike.worker.loops import fit_loop

pytestmark = pytest.mark.low_priority

SEARCHES, SALES = sequences.searches(40), sequences.sales((60, 9, 40))
TEXTS = [sequences.texts(90), sequences.texts(5, 20, seed=1)]
KINDS = {
    "groups": (
        sequences.ranker(),
        lambda read: read(SEARCHES),
        {"feature_cols": ["a", "b"], "label_cols": "grade", "group_col": "query"},
    ),
    "windows": (
        sequences.forecaster(),
        lambda read: windows(read(SALES), 4, 2, time_col="day", series_col="shop"),
        {"feature_cols": ["sold", "price"], "label_cols": "sold"},
    ),
    "mixture": (
        sequences.masked,
        lambda read: mix(list(map(read, TEXTS)), [2, 1], rows=60),
        {"bucket_by_length": True},
    ),
}
FIT = {"epochs": 2, "batch_size": 5, "validation_split": 0.2, "verbose": 0}


@pytest.mark.parametrize("kind", KINDS)
def test_files_in_many_blocks_on_disk_give_the_same_fit(monkeypatch, tmp_path, kind):
    def from_file(table):
        table.to_parquet(path := tmp_path / f"{len(table)}.parquet", row_group_size=7, index=False)
        return TabularDataset.from_parquet_files(path)

    creator, data, options = KINDS[kind]
    small, large = estimator(creator), estimator(creator)
    expected = small.fit(data(lambda table: table), **options, **FIT)
    mapped = []
    keep = keeping._mapped
    monkeypatch.setattr(keeping, "_mapped", lambda *given: mapped.append(1) or keep(*given))
    monkeypatch.setattr(blocks.LocalBlocks, "settings", Settings(shuffle_memory=300))
    monkeypatch.setattr(blocks, "_IN_MEMORY_BYTES", 0)
    monkeypatch.setattr(blocks, "_BLOCK_BYTES", 100)
    monkeypatch.setattr(materialize, "_PACKED_BYTES", 100)
    assert_same_logs(large.fit(data(from_file), **options, **FIT), expected)
    assert_same_weights(large, small, 0)
    assert mapped
    if kind != "mixture":
        ours, theirs = large.predict(data(from_file)), small.predict(data(lambda table: table))
        np.testing.assert_array_equal(ours["prediction"].to_pylist(), list(theirs.prediction))


@pytest.mark.parametrize("kind", KINDS)
def test_a_fit_resumes_inside_an_epoch(monkeypatch, tmp_path, capsys, kind):
    class Interrupt(keras.callbacks.Callback):
        def on_train_batch_begin(self, batch, logs=None):
            mark = tmp_path / "mark"
            if batch == 3 and int(self.model.optimizer.iterations) > 3 and not mark.exists():
                mark.touch()
                raise KeyboardInterrupt

    def run():
        est = estimator(creator, model_dir=tmp_path / "run", checkpoint_seconds=1e-9)
        est.fit(rows, callbacks=[Interrupt()], resume=True, **options, **FIT | {"verbose": 2})
        return est

    monkeypatch.setattr(fit_loop, "_KEEPING_COST", np.inf)
    creator, data, options = KINDS[kind]
    rows = data(lambda table: table)
    calm = estimator(creator)
    calm.fit(rows, **options, **FIT)
    with pytest.raises(KeyboardInterrupt):
        run()
    assert_same_weights(run(), calm, 0)
    assert "Resuming from step 3 of epoch 2" in capsys.readouterr().out


def test_a_worker_keeps_each_row_of_its_windows_once(monkeypatch):
    kept = []
    close = TableReader.close
    monkeypatch.setattr(in_memory, "_BLOCK_BYTES", 2**14)

    def noting(reader):
        kept.append(reader._assembly.stored.size if reader._assembly.held else 0)
        close(reader)

    monkeypatch.setattr(TableReader, "close", noting)
    examples = windows(sequences.sales((2000,)), 100, time_col="day")
    estimator(sequences.forecaster(100, 1)).fit(examples, **KINDS["windows"][2], verbose=0)
    assert max(kept) == 2000 * 3 * 4
