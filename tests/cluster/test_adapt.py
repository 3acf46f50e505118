"""`adapt` on real workers gives what Keras's own gives on all rows in one process."""

import dataclasses

import keras
import numpy as np
import pytest
from adaptable import TABLE, assert_adapted_like_keras, every_layer
from support import estimator, frame

import orcalike

layers = keras.layers


@pytest.mark.slow
def test_every_layer_and_a_chain_through_fit_resume_save_and_load(
    spark, context, tmp_path, monkeypatch
):
    # So little memory that the counts of `site` are split into buckets and put away.
    monkeypatch.setattr(
        context, "settings", dataclasses.replace(context.settings, shuffle_memory=1)
    )
    est = estimator(every_layer, model_dir=tmp_path / "run")
    est.adapt(frame(spark, **TABLE).repartition(5))
    monkeypatch.undo()
    assert_adapted_like_keras(est.get_model(), TABLE)

    est.fit(TABLE, 1, 2000, verbose=0)
    est.save(tmp_path / "model.keras")
    resumed = estimator(every_layer, model_dir=tmp_path / "run")
    with pytest.warns(orcalike.OrcalikeWarning, match="the data or the batch size has changed"):
        resumed.fit(TABLE[:9], 0, resume=True, verbose=0)  # and nothing is adapted to these rows
    loaded = orcalike.Estimator.load(tmp_path / "model.keras", num_workers=2)
    expected = est.predict(TABLE)["prediction"]
    for other in (resumed, loaded):
        np.testing.assert_array_equal(other.predict(TABLE)["prediction"], expected)
    loaded.adapt(TABLE, max_rows=500, reset=True)
    assert_adapted_like_keras(loaded.get_model(), TABLE[:500])

    for number in range(4):
        TABLE[number::4].to_parquet(tmp_path / f"{number}.parquet")
    files = orcalike.datasets.TabularDataset.from_parquet_files(str(tmp_path / "*.parquet"))
    loaded.adapt(files, reset=True)
    assert_adapted_like_keras(loaded.get_model(), TABLE)
