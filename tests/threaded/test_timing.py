"""The history and the profile say where the time went."""

import itertools
import json
import time

import keras
import pytest
from support import classified_rows, estimator, regressor, table

import orcalike
from orcalike.utils import timeline

X, Y = classified_rows(24)
NAP_S = 0.4


def napping(rank):
    def nap(*_, **__):
        time.sleep(NAP_S * (orcalike.worker_context().rank == rank))

    return keras.callbacks.LambdaCallback(on_train_batch_begin=nap)


def test_a_slow_worker_is_named_and_the_parts_add_up():
    history = estimator(regressor, 3).fit((X, Y), 2, 8, callbacks=[napping(2)], verbose=0)
    split = history.time_split[1]
    assert (split.slowest_rank, split.slowest_node) == (2, "first")
    assert split.waiting_for_slowest > 1.8 * NAP_S  # two of three workers, in three steps
    assert split.computing > NAP_S
    parts = split.computing, split.communicating, split.waiting_for_data, split.waiting_for_slowest
    assert sum(parts) == pytest.approx(len(X) / history.rows_per_second[1], rel=0.2)


def test_a_slow_input_counts_as_waiting_for_data():
    def slow_creator(config, batch_size):
        for start in range(0, len(X), batch_size):
            time.sleep(NAP_S)
            yield X[start : start + batch_size], Y[start : start + batch_size]

    split = estimator(regressor, 1).fit(slow_creator, 2, 8, verbose=0).time_split[1]
    assert split.waiting_for_data > NAP_S
    assert split.waiting_for_data > split.communicating + split.waiting_for_slowest


def test_the_work_of_a_transform_counts_as_reading_ahead():
    def busy(batch):
        end = time.thread_time() + NAP_S / 4
        while time.thread_time() < end:
            pass
        return {"features": batch["features"]}

    est = estimator(regressor, 1, transform=busy)
    split = est.fit(table(features=X, label=Y), 2, 24, verbose=0).time_split[1]
    assert NAP_S / 4 <= split.reading_ahead < NAP_S


def test_the_profile_has_every_rank_on_one_clock(tmp_path):
    path = tmp_path / "new" / "profile.json"
    estimator(regressor).fit((X, Y), 1, 8, callbacks=[napping(1)], profile=path, verbose=0)
    events = json.loads(path.read_text())["traceEvents"]

    names = {e["pid"]: e["args"]["name"] for e in events if e["name"] == "process_name"}
    assert names == {rank: f"worker {rank} on 127.0.0.1" for rank in (0, 1)}
    spans = [event for event in events if event["ph"] == "X"]
    for a, b in itertools.permutations(spans, 2):  # a viewer drops spans that cross on a track
        if (a["pid"], a["tid"]) == (b["pid"], b["tid"]):
            assert not a["ts"] < b["ts"] < a["ts"] + a["dur"] < b["ts"] + b["dur"]
    by_name = {(span["pid"], span["name"]): span for span in spans}
    nap, wait = (
        by_name[1, "running the callbacks' `on_train_batch_begin`"],
        by_name[0, "running step 3"],
    )
    assert nap["dur"] >= NAP_S * 1e6
    assert wait["ts"] < nap["ts"] + nap["dur"] / 2 < wait["ts"] + wait["dur"]
    assert {(0, "reading rows"), (1, "tracing the step")} <= set(by_name)


def test_a_failed_fit_leaves_its_profile_and_a_long_one_is_cut(tmp_path, monkeypatch):
    monkeypatch.setattr(timeline, "MAX_EVENTS", 20)
    failing = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: 1 / 0)
    with pytest.raises(orcalike.UserCodeError):
        estimator(regressor).fit((X, Y), callbacks=[failing], profile=tmp_path / "profile.json")
    events = json.loads((tmp_path / "profile.json").read_text())["traceEvents"]
    assert [event["name"] for event in events][9::10] == ["the timeline is full"] * 2


def test_a_profile_that_cannot_be_written_is_refused_before_training(tmp_path):
    (tmp_path / "file").touch()
    est = estimator(regressor)
    with pytest.raises(orcalike.StorageError):
        est.fit((X, Y), profile=tmp_path / "file" / "profile.json")
    assert int(est.get_model().optimizer.iterations) == 0
