"""One call of `evaluate`, on the driver."""

import contextlib
from dataclasses import dataclass

from orcalike.distributed.callback_states import restore_states
from orcalike.distributed.fit_plan import Logs
from orcalike.distributed.messages import Evaluate
from orcalike.driver.call import Call
from orcalike.driver.callbacks import SerializedCallbacks
from orcalike.driver.recovery import RecoveryLoop
from orcalike.driver.worker_group import WorkerGroup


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

    def prepare_data(self, group: WorkerGroup) -> None:
        self.trace_ahead(group, training=False)
        super().prepare_data(group)

    def task(self) -> Evaluate:
        return Evaluate(self.inputs.feeds["data"], self.steps, self.callbacks.setup())
