import warnings

import numpy as np
import pytest

from orcalike import History, OrcalikeWarning
from orcalike.datasets import FileDataset, TabularDataset
from orcalike.protocol.events import Progress
from orcalike.reporting.progress import Display, warn_of_batch_size


def show_an_epoch(display):
    for step, finished in ((10, False), (20, False), (40, True)):
        display.show(
            Progress(
                epoch=0,
                step=step,
                steps=40,
                rows=100 * step,
                seconds=step / 20,
                logs={"mae": 2.0, "loss": 0.5},
                finished=finished,
            )
        )


def test_plain_lines_without_a_terminal(capsys):
    show_an_epoch(Display("auto", epochs=3))
    assert capsys.readouterr().out == "Epoch 1/3 - 2.0 s - loss: 0.5 - mae: 2 - 2,000 rows/s\n"
    show_an_epoch(Display(0))
    assert capsys.readouterr().out == ""


def test_a_bar_on_a_terminal(capsys, monkeypatch):
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    monkeypatch.setenv("COLUMNS", "120")
    show_an_epoch(Display("auto", epochs=3))
    frames = capsys.readouterr().out.split("\r")
    assert any("20/40, 1.0 s left - loss: 0.5 - mae: 2 - 2,000 rows/s" in f for f in frames)


def test_batch_sizes_that_waste_a_large_table_are_warned_of():
    with pytest.warns(OrcalikeWarning, match="only 6 updates in all"):
        warn_of_batch_size(1_000_000, 500_000, 2, 3)
    with pytest.warns(OrcalikeWarning, match="31,250,000 tiny updates"):
        warn_of_batch_size(10**9, 32, 31_250_000, 1)
    with warnings.catch_warnings(action="error"):
        warn_of_batch_size(100, 100, 1, 1)
        warn_of_batch_size(1_000_000, 1000, 1000, 5)


def test_history_plots_validation_at_the_epochs_that_had_it():
    history = History([(0, {"loss": 3.0}), (1, {"loss": 2.0, "val_loss": 2.5})])
    assert history == {"loss": [3.0, 2.0], "val_loss": [2.5]}
    (panel,) = history.plot().axes
    assert [line.get_xydata().tolist() for line in panel.lines] == [[[1, 3], [2, 2]], [[2, 2.5]]]


def test_datasets_show_their_rows_as_text(tmp_path):
    (path := tmp_path / "<i>.csv").write_text("<b>,n\n<script>$1$</script>,1\nplain,2\n")
    table = TabularDataset.from_delimited_files(path, header=True)._repr_html_()
    assert "&lt;b&gt; (string)" in table
    assert "&lt;script&gt;<span>$</span>1" in table
    assert "&lt;i&gt;.csv" in FileDataset.from_files(path)._repr_html_()
    assert ">2.5</td>" in History([(0, {"loss": 2.5})])._repr_html_()


@pytest.mark.parametrize(("rows", "rate"), [(1, "0.025"), (100, "2.5"), (399, "10"), (0, "0")])
def test_metrics_with_several_values_and_slow_rates(capsys, rows, rate):
    logs = {"f1": np.array([0.5, 1 / 3], "float32"), "counts": np.ones((4, 2), int), "note": "a"}
    done = Progress(epoch=0, step=1, steps=1, rows=rows, seconds=40, logs=logs, finished=True)
    Display(2).show(done)
    metrics = "f1: [0.5, 0.3333] - counts: [1, 1, 1, 1, 1, and 3 more]"
    assert capsys.readouterr().out == f"Epoch 1/1 - 40.0 s - {metrics} - {rate} rows/s\n"
