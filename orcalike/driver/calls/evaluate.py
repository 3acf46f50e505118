"""One call of `evaluate`, on the driver."""

import contextlib
from dataclasses import dataclass

from orcalike.driver.calls.call import Call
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

    def run(self) -> Logs:
        with contextlib.closing(self.inputs):
            self.inputs.bind()
            RecoveryLoop(self).run()
        logs, states = self.results[0]
        restore_states(self.callbacks.originals, states)
        return logs

    def prepare_data(self) -> None:
        self.trace_ahead(training=False)
        super().prepare_data()

    def task(self) -> Evaluate:
        return Evaluate(self.inputs.feeds["data"], self.steps, self.callbacks.setup())
