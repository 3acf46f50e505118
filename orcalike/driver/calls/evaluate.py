"""One call of `evaluate`, on the driver."""

import contextlib
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from orcalike.data.batches.runs import slices_of
from orcalike.driver.calls.call import Call
from orcalike.driver.faults.steps import add_row_at_fault
from orcalike.driver.inputs.callbacks import SerializedCallbacks
from orcalike.driver.recovery import RecoveryLoop
from orcalike.protocol.commands import Evaluate
from orcalike.state.callbacks import restore_states
from orcalike.state.position import Logs


@dataclass
class EvaluateCall(Call):
    """The driver's side of one `evaluate`."""

    steps: int | None
    callbacks: SerializedCallbacks

    def run(self) -> Any:
        with contextlib.closing(self.inputs):
            self.inputs.bind()
            try:
                RecoveryLoop(self).run()
            except Exception as error:
                add_row_at_fault(error, self.inputs, None)
                raise
        scores, states = self.results[0]
        restore_states(self.callbacks.originals, states)
        return scores[0] if self.inputs.by is None else self._as_frame(scores)

    def prepare_data(self) -> None:
        self.trace_ahead(training=False)
        super().prepare_data()

    def task(self) -> Evaluate:
        ends = None if self.inputs.by is None else self._slices()[2].tolist()
        return Evaluate(self.inputs.feeds["data"], self.steps, self.callbacks.setup(), ends)

    def _slices(self) -> tuple[pa.Array, np.ndarray, np.ndarray]:
        assert self.inputs.runs is not None
        return slices_of(self.inputs.runs, self.inputs.batch_size)

    def _as_frame(self, scores: list[Logs]) -> Any:
        import pandas as pd

        values, rows, _ = self._slices()
        column = values.to_pandas(integer_object_nulls=True).rename(self.inputs.by)
        return pd.concat([column, pd.Series(rows, name="rows"), pd.DataFrame(scores)], axis=1)
