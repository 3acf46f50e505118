import os
import sys

import nbclient
import nbformat
import pytest
from pages import ROOT

AFTERWARDS = """
assert orcalike.init() is context
assert history["val_acc"][-1] > 0.93


class Brightness(keras.layers.Layer):
    def call(self, pixels):
        return pixels * 0


blind = orcalike.Estimator.from_keras(model_creator, config={"units": 64}, num_workers=2)
assert blind.fit((digits.data, digits.target), 2, 64, verbose=0)["acc"][-1] < 0.15
assert est.evaluate(test, verbose=0)["acc"] > 0.93
assert (est.get_model()(digits.data).numpy().argmax(1) == digits.target).mean() > 0.93
orcalike.shutdown()
"""


class Watching(nbclient.NotebookClient):
    redraws = 0

    def process_message(self, message, cell, index):
        self.redraws += message["msg_type"] == "update_display_data"
        return super().process_message(message, cell, index)


@pytest.mark.slow
def test_the_quickstart_in_a_real_kernel_and_a_redefined_layer(tmp_path, monkeypatch):
    monkeypatch.setenv(
        "PATH", os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    )
    monkeypatch.delenv("MPLBACKEND")
    notebook = nbformat.read(ROOT / "tutorials" / "quickstart.ipynb", 4)
    notebook.cells.append(nbformat.v4.new_code_cell(AFTERWARDS))
    client = Watching(notebook, timeout=240, resources={"metadata": {"path": str(tmp_path)}})
    client.execute()
    nbformat.write(notebook, tmp_path / "executed.ipynb")

    shown = [out.get("data", {}) for cell in notebook.cells for out in cell.get("outputs", [])]
    pages = [data["text/html"] for data in shown if "text/html" in data]
    (progress,) = [page for page in pages if "<progress" in page]
    assert client.redraws >= 2
    assert "Epoch 15/15" in progress
    assert progress.count("<polyline") == 2
    assert sum("image/png" in data for data in shown) == 1
    assert "orcalike.Context" in pages[0]
    assert "On several workers" not in nbformat.writes(notebook)  # the self-check is silent
    assert "ipywidgets" not in nbformat.writes(notebook)
    assert any("4,810 weights" in page for page in pages)
