"""One worker's copy of a model."""

import contextlib
import dataclasses
import itertools
import secrets
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np

from orcalike.collectives.communicator import Communicator
from orcalike.data.batches.steps import BatchReader, Feed, Scanner, StepBlock
from orcalike.embeddings.plain import PlainTables
from orcalike.errors import DataError, ModelError, NonFiniteLossError, UserCodeError, warn
from orcalike.model.building.factory import ModelFactory
from orcalike.model.building.seeding import derive_seed, global_state_lock
from orcalike.model.building.step_building import has_parts_to_build
from orcalike.model.class_weight import ClassWeight
from orcalike.model.files.archive import ArchiveCreator
from orcalike.model.inspection import check_compiled, specs_of
from orcalike.model.optimizers import learning_rates
from orcalike.model.running.stateful import refuse_stateful
from orcalike.model.signature import Signature
from orcalike.model.statistics import BatchNorm, local_statistics
from orcalike.model.variables import (
    assign,
    name_of,
    non_finite,
    optimizer_variables,
    read,
    untrained_variables,
)
from orcalike.patches.keras.api import keras_api_of
from orcalike.protocol.commands import CheckMode
from orcalike.protocol.events import DriverLink, plain_value
from orcalike.state.arrays import ROWS, Key, Placement, divided, nbytes, of_rank
from orcalike.state.changes import Changes
from orcalike.state.model_state import ModelState, capture, keyed, restore, variables_of
from orcalike.state.position import Logs, TrainingPosition
from orcalike.state.transport import Commit, transport_for
from orcalike.step import xla
from orcalike.step.class_weights import ClassWeights
from orcalike.step.function import StepFunction
from orcalike.step.global_batch import GlobalBatch
from orcalike.step.places import Places
from orcalike.step.self_check import Verdict, check_step
from orcalike.step.whole_batch import Gathering
from orcalike.utils.lazy_tf import Variable, tf
from orcalike.utils.phases import phase
from orcalike.worker.frozen import FrozenWeights
from orcalike.worker.scans import Scans
from orcalike.worker.weight_sync import WeightSync

Verdicts = dict[str, Verdict]  # of the self-check, by what a step was traced for


class Replica:
    """A Keras model with the functions traced from it, which lasts from command to command.

    Attributes:
        version: The version of the driver's state that the model holds, or `None` if a failed
            command has left it in a state that the driver does not have.
        check: What the current command wants of the self-check.
        is_like_the_drivers: Whether it has been seen to predict what the driver's copy does.
    """

    def __init__(
        self,
        factory: ModelFactory,
        state: ModelState,
        communicator: Communicator,
        verdicts: Verdicts | None = None,
        batch_norm: BatchNorm = "global",
    ) -> None:
        """The state's arrays may come later, through `catch_up`."""
        is_outline = state.is_built and state.arrays is None
        self.factory = factory
        self.communicator = communicator
        self._batch_norm = batch_norm
        self.model = state.without_arrays().model_from(factory)
        self.api = keras_api_of(self.model)
        self._has_run = False
        self._note_creators_choices()
        self._tables = PlainTables(is_lazy=factory.lazy_embeddings)
        self.changes = Changes(self.model, communicator, self._tables)
        if is_outline or not state.has_optimizers:
            optimizer_variables(self.model)  # which builds them
        self._scans = Scans()
        self.frozen = FrozenWeights(self._untrained_weights, lambda x: self._scans.of(x).checksum)
        if state.arrays is not None:
            self._restore(state)
        self.version: str | None = None if is_outline else state.version
        self.sync = WeightSync(self.model, communicator, batch_norm, self.changes, self._scans)
        self._has_weights = state.is_built
        self._inputs = state.inputs
        self._trainable_layers = [(x, x.trainable) for x in self.api.layers(self.model)]
        self._signatures: dict[str, Signature] = {}
        self._functions: dict[str, StepFunction] = {}
        self._verdicts = {} if verdicts is None else verdicts
        self._committed: list[int] | None = None  # the checksums of the last commit
        self.check: CheckMode = "raise"
        self._has_warned = False
        self.is_like_the_drivers = False

    def _note_creators_choices(self) -> None:
        """A creator may mean a mask to be infinite, or a learning rate to be 0."""
        self._may_be_infinite = set(map(id, non_finite(untrained_variables(self.model))))
        is_loaded = isinstance(self.factory.creator, ArchiveCreator)
        self.means_to_learn = [is_loaded or rate != 0 for rate in learning_rates(self.model)]

    def has_other_trainable_layers(self) -> bool:
        """Whether a callback has frozen or unfrozen one, which no new replica would know of."""
        return any(layer.trainable != at_first for layer, at_first in self._trainable_layers)

    def catch_up(self, state: ModelState) -> bool:
        """Takes the driver's state, or returns False if the model must be created again."""
        if not self._has_weights or not state.is_built:
            return False
        if state.arrays is None:
            return True
        if self._has_run and not state.has_optimizers:
            return False
        if self._restore(state):
            self._functions.clear()
        self.version = state.version
        self._inputs = state.inputs
        group = self.communicator
        self.sync = WeightSync(self.model, group, self._batch_norm, self.changes, self._scans)
        self._committed = None
        return True

    def _restore(self, state: ModelState) -> bool:
        is_outdated = restore(self.model, state, self.communicator.rank, self.communicator.size)
        self.changes.start_from(state)
        self.frozen.note_driver_has_them()
        self.forget_scans()
        return is_outdated

    def rewrite_all(self, *, apart_from: Collection[str] = ()) -> None:
        """For variables that did not come from the driver, apart from the named weights."""
        self.changes.rewrite_all()
        self.frozen.forget(apart_from=apart_from)

    def _untrained_weights(self) -> dict[str, Variable]:
        """Those that a commit would hold whole, and that no step is meant to change."""
        model = self.model
        changing = [*model.trainable_variables, *local_statistics(model, self._batch_norm)]
        weights = self.api.weights(model)
        whole = set(map(id, self._tables.without_all(weights))) - set(map(id, changing))
        return {key.name: x for key, x in keyed("weights", weights).items() if id(x) in whole}

    def forget_scans(self) -> None:
        """Call it before steps, which would have to copy each variable that a scan still holds."""
        self._scans.forget(apart_from=self.frozen.variables)

    @contextlib.contextmanager
    def running(self, command_id: str) -> Iterator[None]:
        """All workers name the commits of a command alike, without asking the driver."""
        self._has_run = True
        self.sync.is_strict = self.check == "raise"
        self._versions = (f"{command_id}/{number}" for number in itertools.count())
        try:
            yield
        except BaseException:
            self.version = None
            raise
        finally:
            self.forget_scans()

    def open(self, feed: Feed, first_pass: int = 0) -> BatchReader:
        with phase(f"opening `{feed.argument}`"):
            return feed.open(self.communicator, self.factory.seed, first_pass)

    def signature_for(self, reader: Scanner) -> Signature:
        """Builds the model for the reader's batches, and checks the two against each other."""
        seen = specs_of(reader.spec[0], ["input"])
        key = repr(seen)
        if key not in self._signatures:
            try:
                self._signatures[key] = self.factory.build(self.model, seen)
            except UserCodeError as error:
                if self._inputs is None or self._inputs.describe() == seen.describe():
                    raise
                raise DataError(
                    f"The data gives {seen.describe()}, but the model takes "
                    f"{self._inputs.describe()}. {error}"
                ) from None
        self._inputs = self._inputs or seen
        if self._inputs.rest is None and has_parts_to_build(self.model):
            with contextlib.suppress(UserCodeError):  # the real step will report it, if one runs
                inputs = dataclasses.replace(
                    self._inputs, rest=specs_of(reader.spec[1:], ["label"])
                )
                self.factory.build_by_step(self.model, inputs)
                self._inputs = inputs
        self.changes.find_tables()
        return self._signatures[key]

    def build(self, reader: Scanner, driver: DriverLink) -> Signature:
        """Builds the model on all workers together, which then have the same first weights."""
        signature = self.signature_for(reader)
        if not self._has_weights:
            self._note_creators_choices()
            own = capture(self.model, has_rows=False)
            first = self.communicator.broadcast(own, "share the weights")
            self._restore(first)
            self.rewrite_all()
            self._has_weights = True
            self.commit(driver, None)
        return signature

    def prepare(self, reader: BatchReader, driver: DriverLink) -> None:
        """Makes the model and the reader's labels ready for each other."""
        signature = self.build(reader, driver)
        check_compiled(self.model)
        reader.fit_labels(signature)

    def step_function(
        self, reader: BatchReader, training: bool, class_weight: ClassWeight | None
    ) -> StepFunction:
        model = self.model
        group = self.communicator
        padder = reader.padder
        self.refuse_shared_state()
        rows = reader.even_rows if training and group.size == 1 and not padder else None
        if rows and not xla.is_worth_trying(model, reader.spec, rows, reader.steps or 0):
            rows = None
        numbers = {id(weight): number for number, weight in enumerate(self.api.weights(model))}
        trainable = [numbers.get(id(weight), id(weight)) for weight in model.trainable_variables]
        places = Places.for_batches(reader)
        key = repr((reader.spec, padder, places, training, class_weight, trainable, rows))
        if key not in self._functions:
            steps = self._steps(derive_seed(self.factory.seed, training), training=training)
            steps = dataclasses.replace(steps, places=places)
            weights = None
            if class_weight:
                weights = ClassWeights(model, self.signature_for(reader).outputs, class_weight)
            with self._tracing():
                self._functions[key] = StepFunction(steps, reader.spec, weights, rows, padder)
        return self._functions[key]

    def predicting(self) -> GlobalBatch:
        """With a new seed, since each call must draw anew."""
        seed = self.communicator.broadcast(secrets.randbits(31), "predict")
        return self._steps(seed, training=False)

    def _steps(self, seed: int, *, training: bool) -> GlobalBatch:
        return GlobalBatch(
            model=self.model,
            group=self.communicator,
            training=training,
            seed=seed,
            batch_norm=self._batch_norm,
            tables=self._tables,
        )

    def random_streams(self) -> list[Any]:
        return [state.tolist() for state in read(self.api.random_states(self.model))]

    def refuse_shared_state(self) -> None:
        if self.communicator.size > 1:
            refuse_stateful(self.model, "on several workers", "Pass `num_workers=1`.")

    def checked(self, function: StepFunction, block: StepBlock) -> StepFunction:
        """Runs the self-check once for each function, and returns the function to go on with."""
        if self.communicator.size == 1 or self.check == "off":
            return function
        group = self.communicator
        key = next(key for key, known in self._functions.items() if known is function)
        verdict = self._verdicts.get(key)
        # A new worker takes the verdict of one that has it.
        (lowest,), (highest,) = group.min_max([group.rank if verdict else -1], "check")
        if highest < 0:
            with phase("running the self-check"):
                verdict = check_step(function, block)
        elif lowest < 0:
            verdict = group.broadcast(verdict, "share the self-check's verdict", int(highest))
        assert verdict is not None
        self._verdicts[key] = verdict
        if verdict.mends != function.gathering.mends:
            steps = dataclasses.replace(function.steps, gathering=Gathering.mended(verdict.mends))
            with self._tracing():
                function = dataclasses.replace(function, steps=steps)
            self._functions[key] = function
        if verdict.sightings is not None:
            function.steps.sightings.by_number = dict(verdict.sightings.by_number)
        if function.gathering.may_log_any is None:
            function.gathering.may_log_any = verdict.may_log_any
        if verdict.problem is not None:
            if self.check == "raise":
                raise ModelError(verdict.problem)
            if group.rank == 0 and not self._has_warned:
                warn(verdict.problem)
            self._has_warned = True
        return function

    @contextlib.contextmanager
    def _tracing(self) -> Iterator[None]:
        with phase("tracing the step"), global_state_lock, self.api.creating():
            yield
        self._metric_results = tf.function(self.model.get_metrics_result, autograph=False)

    def metric_results(self) -> Logs:
        compute = self.model.get_metrics_result if self.model.run_eagerly else self._metric_results
        return {name: plain_value(value) for name, value in compute().items()}

    def check_finite(self, where: str) -> None:
        variables = (x for x in self.sync.non_finite() if id(x) not in self._may_be_infinite)
        for name in itertools.chain(map(name_of, variables), self.changes.not_finite()):
            raise NonFiniteLossError(f"The variable {name!r} became NaN or infinite {where}.")

    def commit(self, driver: DriverLink, position: TrainingPosition | None) -> None:
        """A collective, which hands the variables to the driver. They must be equal everywhere."""
        group = self.communicator
        self.changes.agree()
        if not self._has_changed():
            driver.report(Commit(None, position))
            return
        self.version = next(self._versions)
        state = self._named(self.changes.commit(self.frozen.unchanged(group)))
        self.frozen.note_driver_has_them()
        self._committed = self.sync.checksums()
        common, own = map(nbytes, divided(state.arrays or {}))
        (in_shards,) = group.sum([own], "measure a commit") if state.tables else [0]
        transport_for(common + int(in_shards)).commit(Commit(state, position), group, driver)

    def committed_state(self) -> ModelState:
        """A collective. It has only what a commit would hold now."""
        return self._named(self.changes.capture(self.frozen.unchanged(self.communicator)))

    def _named(self, state: ModelState) -> ModelState:
        assert self.version is not None
        return dataclasses.replace(state, inputs=self._inputs, version=self.version)

    def state_between_commits(self) -> ModelState:
        """Each rank's statistics stay its own, so that taking it changes no result."""
        rank = self.communicator.rank
        state = self.committed_state()
        arrays = state.arrays or {}
        for key in self._local_statistics():
            arrays[Key(key.name, Placement.PER_RANK, rank)] = arrays.pop(key)
            arrays[Key(ROWS, Placement.PER_RANK, rank)] = np.asarray(self.sync.rows)
        return state

    def take_own_statistics(self, state: ModelState) -> None:
        """Again, since the hooks at the start of an epoch make the workers' variables equal."""
        own = of_rank(state.arrays or {}, self.communicator.rank, self.communicator.size)
        statistics = self._local_statistics()
        assign(list(statistics.values()), [own[key.name] for key in statistics])
        self.sync.rows = int(own.get(ROWS, 0))

    def _local_statistics(self) -> dict[Key, Variable]:
        wanted = set(map(id, self.sync.local_statistics()))
        return {key: one for key, one in variables_of(self.model).items() if id(one) in wanted}

    def _has_changed(self) -> bool:
        differs = self._committed != self.sync.checksums() or self.changes.any_row()
        _, (changed,) = self.communicator.min_max([differs], "commit")
        return bool(changed)
