"""One call of `fit`, on the driver: its plan, its checkpoints, and how it ends."""

import dataclasses
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from orcalike.data.batches.class_balance import counted_weights, refuse_multi_label
from orcalike.data.batches.creators.feed import CreatorFeed
from orcalike.data.batches.steps import Feed
from orcalike.data.batches.table_feed import TableFeed
from orcalike.driver.calls.adapt import adapt_empty_layers
from orcalike.driver.calls.call import Call
from orcalike.driver.calls.unknown_values import warn_of_unknown_values
from orcalike.driver.faults.naming import naming_rows
from orcalike.driver.faults.steps import add_row_at_fault
from orcalike.driver.inputs.callbacks import SerializedCallbacks
from orcalike.driver.recovery import RecoveryLoop
from orcalike.driver.resuming.checkpointing import (
    Checkpointing,
    Resumption,
    check_same_rows,
    restarted_epoch,
)
from orcalike.driver.resuming.fit_arguments import rows_of
from orcalike.errors import NonFiniteLossError, warn
from orcalike.model.class_weight import needs_counting
from orcalike.protocol.commands import Command, Fit, FitOptions, Reread, Task
from orcalike.protocol.events import Event, Progress, Started, TookSnapshot, Traced
from orcalike.reporting.history import History
from orcalike.reporting.profile import Profile
from orcalike.reporting.progress import starves, warn_of_batch_size, warn_of_slow_input
from orcalike.state.callbacks import restore_states
from orcalike.state.position import Logs, TrainingPosition
from orcalike.state.transport import Commit
from orcalike.utils.checks import counted, listing


@dataclass
class FitCall(Call):
    """The driver's side of one `fit`. `run` lists its steps, and the methods follow in order."""

    options: FitOptions
    callbacks: SerializedCallbacks
    checkpointing: Checkpointing | None
    on_epoch: Callable[[int, Logs], None] | None
    profile: Profile | None
    can_pause = True

    def run(self, record: Callable[[int, Logs], None]) -> History:
        """`record` gets each epoch's logs once."""
        self._record = record
        self._timings = dict[int, Progress]()
        self._has_stated_plan = self._has_warned_of_input = False
        self._has_work = True
        self._id = uuid.uuid4().hex
        self._snapshot: TookSnapshot | None = None  # since the last commit
        try:
            with naming_rows(self.workers, self.inputs):
                self._train()
        except NonFiniteLossError as error:
            error.history = self._history()
            if not self.callbacks.stop_quietly_on_nan:
                raise
            warn(str(error))
        finally:
            self.inputs.close()
            if self.position and self.position.callbacks is not None:
                restore_states(self.callbacks.originals, self.position.callbacks)
            self.make_durable()
            if self.profile is not None:
                self.profile.write()
        if self.checkpointing is not None:
            self.checkpointing.check_written()
        return self._history()

    def _train(self) -> None:
        try:
            binding = self.inputs.bind().get("data")
            if binding and self.options.class_weight:
                refuse_multi_label(self.options.class_weight, binding)
            self._prepare_layers()
            RecoveryLoop(self).run()
        except Exception as error:
            if isinstance(error, NonFiniteLossError):
                kept = f"the estimator keeps its last good weights, from {self.committed}"
                error.args = (f"{error} Training stopped, and {kept}.",)
            add_row_at_fault(error, self.inputs, self.position)
            raise
        if self.checkpointing and self.position:
            self.checkpointing.end(self.position, has_run=self._has_work)

    def _prepare_layers(self) -> None:
        steps = self.options.steps_per_epoch if self.inputs.comes_from_creator else None
        max_rows = steps and steps * self.inputs.batch_size  # because a creator may never end
        if self.options.epochs > self.options.initial_epoch:
            warn_of_unknown_values(self.workers, self.inputs, max_rows)
        adapted = adapt_empty_layers(self.workers, self.inputs, max_rows)
        if adapted:
            names = listing((one.shown.name for one in adapted), limit=5)
            self.display.say(f"Adapted {counted(len(adapted), 'empty layer')} to `data`: {names}")

    def prepare_data(self) -> None:
        weights = self.options.class_weight
        if not needs_counting(weights):  # since they are part of the step
            self.trace_ahead(training=True, class_weight=weights)
        train = self.inputs.read(self.blocks)["data"]
        if self.position is None:
            if weights and needs_counting(weights):
                assert isinstance(train, TableFeed)
                weights = counted_weights(weights, train.table, self.blocks, self.store.signature())
                self.options = dataclasses.replace(self.options, class_weight=weights)
            self._begin(train)
        elif train.fingerprint != self._fingerprint:  # it was lost, and has been read again
            self.position = restarted_epoch(self.position)
            self._id = uuid.uuid4().hex
            self._snapshot = None
        self._fingerprint: str = train.fingerprint

    def _begin(self, train: Feed) -> None:
        options = self.options
        if isinstance(train, TableFeed):
            rows = train.table.rows
            epochs = options.epochs - options.initial_epoch
            self._state_plan(
                counted(rows, self.inputs.example_noun), options.steps_per_epoch or train.steps
            )
            if options.steps_per_epoch is None:
                warn_of_batch_size(rows, train.batch_size, train.steps, epochs)
        self._resumed: Resumption | None = None
        if self.checkpointing is not None:
            self._resumed = self.checkpointing.resumption(train, options, self._arguments_of_data())
        if not self._creators_to_reread():
            self._take_position()

    def _creators_to_reread(self) -> dict[str, Feed]:
        """A finished fit stands for this one only if they still give the rows that it has read."""
        if self._resumed is None or self._resumed.trusts_creators:
            return {}
        feeds = self._feeds().items()
        return {argument: feed for argument, feed in feeds if isinstance(feed, CreatorFeed)}

    def _feeds(self) -> dict[str, Feed]:
        feeds = dict(self.inputs.feeds)
        for argument, feed in feeds.items():
            if isinstance(feed, CreatorFeed) and self.checkpointing is not None:
                feeds[argument] = dataclasses.replace(feed, keeps_reading=True)
        return feeds

    def _take_position(self) -> None:
        options = self.options
        resumed = self._resumed
        if self.checkpointing is not None:
            self.checkpointing.accept()
        self._first_pass = max(self.store.remembered.passes, options.initial_epoch)
        self.position = TrainingPosition(epoch=options.initial_epoch, pass_number=self._first_pass)
        if resumed is not None:
            self.position = resumed.position
            self._remember(self.position)
            if resumed.first_pass is None:
                warn(
                    "This fit was finished before the restart, so it trains nothing. The model "
                    "has the weights of the newest checkpoint, which is from a later fit."
                )
                self._has_work = False
                self.position = dataclasses.replace(self.position, callbacks=None)
            else:
                self._first_pass = resumed.first_pass
                ending = ", where this fit had finished" * options.ends_at(self.position)
                self.display.say(f"Resuming from {self.position.describe()}{ending}")
        self._next_epoch = self.position.epoch

    def _arguments_of_data(self) -> dict[str, object]:
        """The columns that the fit reads, whether they were named or not, and its other rows."""
        chosen = self.inputs.remembered()
        validation = None if self.inputs.holdout else self.inputs.feeds.get("validation_data")
        return {
            "feature_cols": list((chosen.features or {}).values()),
            "label_cols": list((chosen.labels or {}).values()),
            "sample_weight_col": chosen.weight,
            "group_col": chosen.group,
            "validation_data": rows_of(validation, self.blocks),
        }

    def task(self) -> Fit | Reread | None:
        if self.position is None:
            assert self._resumed is not None
            return Reread(self._creators_to_reread(), self._resumed.position.readings)
        if not self._has_work:
            return None
        feeds = self._feeds()
        return Fit(
            train=feeds["data"],
            validation=feeds.get("validation_data"),
            options=self.options,
            callbacks=self.callbacks.setup(self.store.notes(self.inputs.remembered())),
            first_pass=self._first_pass,
            start=self.position,
            id=self._id,
            snapshot=self._snapshot.snapshot if self._snapshot else None,
        )

    def finish(self, results: list[Any]) -> Task | None:
        if self.position is not None:
            return None
        for argument in self._creators_to_reread():
            check_same_rows(argument, results[0].get(argument))
        self._take_position()
        return self.task()

    def command(self, task: Task) -> Command:
        elapsed = self.profile.seconds if self.profile else None
        return dataclasses.replace(super().command(task), profile_from=elapsed)

    def on_event(self, event: Event) -> None:
        super().on_event(event)
        if isinstance(event, Started):
            self._state_plan("a creator's data", event.steps)
        elif isinstance(event, Progress) and event.epoch is not None:
            if event.split is not None:
                node = self.nodes[event.split.slowest_rank]
                event.split = dataclasses.replace(event.split, slowest_node=node)
                self._timings[event.epoch] = event
            if starves(event) and not self._has_warned_of_input:
                self._has_warned_of_input = True
                warn_of_slow_input(event, self.inputs.feeds["data"].how_to_speed_up)
        elif isinstance(event, Commit) and event.position:
            self._snapshot = None
            self._keep(event.position)
        elif isinstance(event, TookSnapshot):
            self._snapshot = event
        elif isinstance(event, Traced) and self.profile is not None:
            self.profile.events += event.events

    @property
    def place(self) -> str:
        took = self._snapshot
        return (
            took.place if took and (took.snapshot or self.lease.has_survivor()) else self.committed
        )

    def _state_plan(self, data: str, steps: int | None) -> None:
        if not self._has_stated_plan:
            self._has_stated_plan = True
            self.display.state_plan(data, self.workers.count, steps, self.inputs.batch_size)

    def _keep(self, at: TrainingPosition) -> None:
        self._remember(at)
        if self.checkpointing is not None:
            self.checkpointing.keep(at, self._first_pass, self._fingerprint)
        if at.history and at.history[-1][0] >= self._next_epoch:
            epoch, logs = at.history[-1]
            self._next_epoch = epoch + 1
            self._record(epoch, logs)
            if self.on_epoch is not None:
                self.make_durable()
                self.on_epoch(epoch, dict(logs))

    def _remember(self, at: TrainingPosition) -> None:
        self.store.remembered = dataclasses.replace(self.inputs.remembered(), passes=at.next_pass)

    def make_durable(self) -> None:
        if self.checkpointing is not None:
            self.checkpointing.wait()

    def _history(self) -> History:
        history = History(self.position.history if self.position else (), self._timings)
        history.skipped_rows = sum(tally.skipped for tally in self.inputs.tallies.values())
        return history
