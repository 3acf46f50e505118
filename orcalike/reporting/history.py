"""What `fit` returns."""

import math
import sys
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from orcalike.errors import needing_extra
from orcalike.protocol.events import Progress, TimeSplit
from orcalike.utils import markup

if TYPE_CHECKING:
    import pandas as pd

_EPOCHS_SHOWN = 10


class History(dict[str, list[Any]]):
    """The results of a fit: a dict from Keras's names, such as `loss`, to a value for each epoch.

    Attributes:
        epoch: The numbers of the epochs that ran, counting from 0 as in Keras.
        run_id: The id of the fit's run in MLflow, or `None` if it was not recorded.
        skipped_rows: How many rows of the training and the validation data `on_invalid="skip"` has
            left out.
        rows_per_second: The training speed in each epoch. This list and the next three have NaN
            for an epoch that an earlier program ran.
        steps: The number of steps in each epoch.
        waiting_share: The fraction of each epoch in which a worker waited for data.
        checkpoint_seconds: How long the workers paused in each epoch for commits and snapshots.
        time_split: Where the time of each epoch went, and which worker was the slowest. It has
            `None` for an epoch that an earlier program ran.
    """

    def __init__(
        self,
        epochs: Iterable[tuple[int, Mapping[str, Any]]] = (),
        timings: Mapping[int, Progress] | None = None,
    ) -> None:
        super().__init__()
        self.epoch: list[int] = []
        self.run_id: str | None = None
        self.skipped_rows = 0
        self._epochs_of: dict[str, list[int]] = {}
        for epoch, logs in epochs:
            self.epoch.append(epoch)
            for name, value in logs.items():
                self.setdefault(name, []).append(value)
                self._epochs_of.setdefault(name, []).append(epoch)
        timed = [(timings or {}).get(epoch) for epoch in self.epoch]
        self.rows_per_second = [one.rows / one.seconds if one else math.nan for one in timed]
        self.waiting_share = [one.waited / one.seconds if one else math.nan for one in timed]
        self.steps = [one.step if one else math.nan for one in timed]
        self.checkpoint_seconds = [one.committing if one else math.nan for one in timed]
        self.time_split: list[TimeSplit | None] = [one.split if one else None for one in timed]

    @property
    def history(self) -> "History":
        """This same object, so that code written for Keras's `History` works."""
        return self

    def to_pandas(self) -> "pd.DataFrame":
        """Converts the history to a table.

        Returns:
            A DataFrame with a row for each epoch. It has NaN where an epoch was not validated.
        """
        import pandas as pd

        columns = {name: pd.Series(self[name], self._epochs_of[name]) for name in self}
        return pd.DataFrame(columns, index=pd.Index(self.epoch, name="epoch"))

    def plot(self) -> Any:
        """Plots the training and validation curves.

        Returns:
            A Matplotlib figure with a panel for each metric.

        Raises:
            OrcalikeError: Matplotlib is not installed.
        """
        with needing_extra("`History.plot`", "Matplotlib", "plot"):
            from matplotlib import pyplot, ticker

        curves = [name for name, values in self.items() if isinstance(values[0], float)]
        names = sorted({n.removeprefix("val_") for n in curves}, key=lambda n: (n != "loss", n))
        panels = max(len(names), 1)
        figure, axes = pyplot.subplots(
            1, panels, figsize=(4.5 * panels, 3.2), squeeze=False, layout="constrained"
        )
        for name, panel in zip(names, axes[0], strict=False):
            for key, label in ((name, "training"), (f"val_{name}", "validation")):
                if key in curves:
                    epochs = [epoch + 1 for epoch in self._epochs_of[key]]
                    panel.plot(epochs, self[key], marker=".", label=label)
            panel.set(title=name, xlabel="epoch")
            panel.xaxis.set_major_locator(ticker.MaxNLocator(integer=True))
            panel.legend()
        if "ipykernel" in sys.modules:
            pyplot.close(figure)  # or a cell that returns it would show it twice
        return figure

    def _repr_html_(self) -> str:
        rows = self.to_pandas().rename(index=lambda epoch: epoch + 1).tail(_EPOCHS_SHOWN)
        return markup.table(["epoch", *self], rows.itertuples())
