"""Keeps an estimator's fits in a `model_dir`, and takes them up again in a later program."""

import contextlib
import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, Literal

from orcalike.data.batches.creators.feed import CreatorFeed
from orcalike.data.batches.creators.readings import Rows
from orcalike.data.batches.plans.base import ORDER_VERSION
from orcalike.data.batches.steps import Feed
from orcalike.data.batches.table_feed import TableFeed
from orcalike.data.columns.checksum import is_same_data
from orcalike.driver.models.store import ModelStore
from orcalike.driver.resuming.fit_arguments import changed_names, digests_of, older_config_digests
from orcalike.driver.resuming.hyperparameters import hyperparameters
from orcalike.driver.resuming.stored_callbacks import StoredCallbacks
from orcalike.errors import ModelError, warn
from orcalike.io import locations, storage
from orcalike.model.optimizers import learning_rates, set_learning_rates
from orcalike.protocol.commands import FitOptions
from orcalike.shipping.digests import digest
from orcalike.state.checkpoint import Checkpoint, Lineage
from orcalike.state.model_dir import MOST_FAILURES, CheckpointManager, new_run
from orcalike.state.model_state import ModelState
from orcalike.state.position import TrainingPosition
from orcalike.utils.lazy_tf import Callback

Resume = bool | Literal["force"]

_ANOTHER_MODEL = (
    "is from a different model: its layers, its weights' shapes or its optimizer differ from what "
    "`model_creator` builds."
)
_AFRESH = "To start a new run, leave out `resume=True`."
_ON_PURPOSE = f'To go on from it all the same, pass `resume="force"`. {_AFRESH}'
_NAME_THE_FILES = "name them in `data_config` to train on, or leave out `resume=True` for a new run"


@dataclasses.dataclass(frozen=True)
class Resumption:
    """Where a fit goes on.

    Attributes:
        first_pass: `None` if the checkpoint is from a later fit.
        trusts_creators: Whether it goes on without reading its data creators again.
    """

    position: TrainingPosition
    first_pass: int | None
    trusts_creators: bool


@dataclasses.dataclass
class Run:
    """One estimator's training, over all of its restarts and its calls of `recompile`.

    Attributes:
        model_dir: Where its checkpoints are.
        seed: The one that the user gave.
        arguments: A digest of each argument of `from_keras` that changes the result.
        name: `None` until a checkpoint has been written or resumed from.
        loaded: A digest of the weights that were loaded before its first fit.
    """

    model_dir: str
    seed: int | None
    arguments: dict[str, str]
    name: str | None = None
    loaded: str | None = None


class Checkpointing:
    """A run's checkpoints between two calls of `recompile`."""

    def __init__(self, run: Run, store: ModelStore) -> None:
        directory = run.model_dir
        # Apart, so that a program that runs again finds each fit's own checkpoints.
        stage = len(store.factory.changes)
        if stage:
            directory = locations.join(directory, f"recompiled-{stage}")
        self._run = run
        self._store = store
        self._manager = CheckpointManager(directory)
        self._found: Checkpoint | None = None
        self._undo = contextlib.ExitStack()  # of a restored state, until the fit takes it up
        self._finished_fits: list[dict[str, Any]] = []
        self._has_checkpoint = self._has_returned_newest = False

    @functools.cached_property
    def _hyperparameters(self) -> dict[str, Any]:
        """First read before any state is restored, which would bring its own learning rate."""
        return hyperparameters(self._store.model)

    def begin(
        self, resume: Resume, arguments: Mapping[str, Any], callbacks: list[Callback]
    ) -> None:
        """With `resume`, it gives the model the state of this run's newest checkpoint."""
        storage.check_writable(self._manager.directory, "model_dir")
        self._manager.forget_failures()
        self._hyperparameters  # noqa: B018
        self._resume = resume
        self._digests = digests_of({**arguments, "validation_data": None})  # until it is read
        self._data_config = arguments["data_config"]
        self._callbacks = StoredCallbacks(callbacks)
        if self._run.name is None:
            self._run.loaded = self._store.loaded_digest
        self._found = self._restore_newest() if resume else None

    def stored_fills(self) -> dict[str, Any]:
        """Those that the weights were trained with which `begin` would restore."""
        newest = self._manager.newest(self._run.name)
        lineage = newest.checkpoint.lineage if newest else None
        if lineage is None or lineage.arguments is None:
            return {}
        is_alike = lineage.arguments.get("fill_nulls") == self._run.arguments.get("fill_nulls")
        return lineage.fills or {} if is_alike else {}

    def resumption(
        self, train: Feed, options: FitOptions, of_the_data: Mapping[str, Any]
    ) -> Resumption | None:
        """Returns `None` if the fit begins anew, from the weights that the model has now."""
        self._arguments = self._run.arguments | self._digests | digests_of(of_the_data)
        if isinstance(train, CreatorFeed):
            self._arguments["data"] = train.creator_digest
        changes = self._store.factory.changes
        if changes:
            self._arguments["recompile"] = digest(changes)
        self._fit: dict[str, Any] = {
            "data": train.fingerprint,
            "epochs": options.epochs,
            "arguments": self._arguments,
        }
        found = self._found
        if found is None:
            return None
        at = found.position
        is_forced = self._resume == "force"
        earlier = self._same_earlier_fit(found)
        if earlier is not None:
            readings = earlier.get("readings", {})  # version 3 has none
            at = dataclasses.replace(at, history=earlier["history"], readings=readings)
            return Resumption(at, None, trusts_creators=is_forced)
        changed = self._changed_arguments(found)
        if options.ends_at(at):
            changed += self._changes_that_matter_at_the_end(found, train)
            if changed or self._has_returned_newest:
                self._begin_after(at, changed)
                return None
            self._check_may_return(at, options)
        elif changed and _is_finished(found):
            self._begin_after(at, changed)
            return None
        elif changed:
            raise ModelError(
                f"The fit in `model_dir` is not finished, and {', '.join(changed)} has changed "
                f"since its checkpoint. {_ON_PURPOSE}"
            )
        trusts_creators = is_forced or not options.epochs or not options.ends_at(at)
        return Resumption(
            self._position_in(found, train, options), found.first_pass, trusts_creators
        )

    def accept(self) -> None:
        """The fit has begun, from whatever state `begin` has given the model."""
        self._undo.pop_all()

    def close(self) -> None:
        """If the fit has not begun, the estimator is as before, and has joined no run."""
        self._undo.close()

    def keep(self, at: TrainingPosition, first_pass: int, data: str) -> None:
        """Starts to write a checkpoint. It raises if too many in a row have failed."""
        if not (at.history or at.step_in_epoch):  # or it would hide the run before
            return
        self._run.name = self._run.name or new_run()
        self._has_checkpoint = True
        self._has_returned_newest = False
        states = at.callbacks or []
        lineage = Lineage(
            hyperparameters=self._hyperparameters,
            arguments=self._arguments,
            callbacks=self._callbacks.described(states),
            epochs=self._fit["epochs"],
            loaded=self._run.loaded,
            fills={name: self._store.rules.fills[name] for name in self._store.rules.statistics},
            earlier_fits=list(self._finished_fits),
        )
        checkpoint = self._store.checkpoint(
            position=dataclasses.replace(at, callbacks=self._callbacks.storable(states)),
            first_pass=first_pass,
            callbacks=self._callbacks.classes,
            data=data,
            lineage=lineage,
        )
        self._manager.add(checkpoint, self._run.name)
        self._manager.check(tolerated=MOST_FAILURES - 1)

    def newest_files(self) -> list[str]:
        """Those of the checkpoint that was written last, once `check_written` has returned."""
        return self._manager.newest_files()

    def wait(self) -> None:
        self._manager.wait()

    def check_written(self) -> None:
        """Raises unless the newest checkpoint is on disk."""
        self._manager.wait()
        self._manager.check(tolerated=0)

    def end(self, at: TrainingPosition, *, has_run: bool) -> None:
        """Notes that the fit has returned its result."""
        self._has_returned_newest = has_run and self._has_checkpoint
        if self._resume:
            self._finished_fits.append(
                {**self._fit, "history": at.history, "readings": at.readings}
            )

    def _restore_newest(self) -> Checkpoint | None:
        newest = self._manager.newest(self._run.name)
        if newest is None:
            return None
        found, run, name = newest
        if found.layers != self._store.layer_classes:
            raise ModelError(f"{name} {_ANOTHER_MODEL} {_AFRESH}")
        if self._run.name is None and self._replaces_loaded_weights(found):
            if _is_finished(found):
                return None
            raise ModelError(
                f"{name} is from an unfinished fit that began with other weights than those "
                f"that you have loaded. {_ON_PURPOSE}"
            )
        changed = [] if self._has_checkpoint else self._changed_hyperparameters(found, name)
        if not self._has_returned_newest:  # or the model may be further than it
            self._restore(found, name, keeps_rates=any("learning_rate" in x for x in changed))
        self._undo.callback(self._set_run, self._run.name, self._has_checkpoint)
        self._set_run(run, True)
        return dataclasses.replace(found, state=ModelState())  # which the store has now

    def _set_run(self, name: str | None, has_checkpoint: bool) -> None:
        self._run.name = name
        self._has_checkpoint = has_checkpoint

    def _restore(self, found: Checkpoint, name: str, *, keeps_rates: bool) -> None:
        store = self._store
        rates = learning_rates(store.model)
        before = (store.factory, store.state)
        try:
            store.restore(found)
        except ModelError:
            raise ModelError(f"{name} {_ANOTHER_MODEL} {_AFRESH}") from None
        self._undo.callback(store.replace, *before)
        if keeps_rates:
            set_learning_rates(store.model, rates)
            store.adopt(store.model)

    def _replaces_loaded_weights(self, found: Checkpoint) -> bool:
        loaded = self._run.loaded
        lineage = found.lineage
        if loaded is None or lineage is None or lineage.epochs is None or self._resume == "force":
            return False
        return loaded != lineage.loaded and loaded != found.state.weights_digest()

    def _changed_hyperparameters(self, found: Checkpoint, name: str) -> list[str]:
        then = {**(found.lineage.hyperparameters if found.lineage else {}), "seed": found.seed}
        now = self._hyperparameters | ({} if self._run.seed is None else {"seed": self._run.seed})
        # A name that only one has may be another version's of Keras.
        changed = [n for n in now if n in then and repr(then[n]) != repr(now[n])]
        if changed and self._resume != "force":
            shown = (f"`{n}` was {_shown(then[n])} and is {_shown(now[n])}" for n in changed[:3])
            raise ModelError(
                f"{name} is from a run with other settings: {'; '.join(shown)}. {_ON_PURPOSE}"
            )
        return changed

    def _same_earlier_fit(self, found: Checkpoint) -> dict[str, Any] | None:
        number = len(self._finished_fits)
        for earlier in found.lineage.earlier_fits[number : number + 1] if found.lineage else ():
            is_alike = all(earlier[key] == self._fit[key] for key in ("data", "epochs"))
            if is_alike and not self._changed_since(
                earlier.get("arguments"), earlier.get("config")
            ):
                return earlier
        return None

    def _changed_arguments(self, found: Checkpoint) -> list[str]:
        lineage = found.lineage
        return self._changed_since(lineage.arguments, lineage.config) if lineage else []

    def _changed_since(
        self, arguments: dict[str, str] | None, config: dict[str, str] | None
    ) -> list[str]:
        """Version 3 has digests of the configs alone."""
        if self._resume == "force":
            return []
        if arguments is not None:
            return changed_names(arguments, self._arguments)
        now = older_config_digests(self._store.factory.config, self._data_config)
        return changed_names(config or {}, now)

    def _changes_that_matter_at_the_end(self, found: Checkpoint, train: Feed) -> list[str]:
        """An unfinished fit can go on with these."""
        changed = []
        if not is_same_data(found.data, train.fingerprint):
            changed.append("the data or the batch size")
        if self._resume != "force" and self._callbacks.differ_from(found):
            changed.append("`callbacks`")
        return changed

    def _begin_after(self, at: TrainingPosition, changed: list[str]) -> None:
        if not self._has_returned_newest:
            warn(
                f"The fit in `model_dir` is finished, and {', '.join(changed)} has changed. So "
                f"this is a new fit, which starts from that one's weights. {_AFRESH}"
            )
        passes = max(self._store.remembered.passes, at.next_pass)
        self._store.remembered = dataclasses.replace(self._store.remembered, passes=passes)

    def _check_may_return(self, at: TrainingPosition, options: FitOptions) -> None:
        is_past = (at.epoch, at.step_in_epoch) > (options.epochs, 0)
        if is_past and options.epochs and self._resume != "force":
            raise ModelError(
                f"The checkpoint in `model_dir` is from {at.describe()}, which is past "
                f"`epochs={options.epochs}`. {_ON_PURPOSE}"
            )

    def _position_in(self, found: Checkpoint, train: Feed, options: FitOptions) -> TrainingPosition:
        at = found.position
        if not is_same_data(found.data, train.fingerprint):
            at = restarted_epoch(at)
        elif at.step_in_epoch > (options.steps_per_epoch or at.step_in_pass):
            at = restarted_epoch(at, "`steps_per_epoch`")
        elif _is_in_an_old_order(at, train) and not options.ends_at(at):
            at = restarted_epoch(at, "The way in which orcalike shuffles")
        must_be_whole = self._resume != "force" and not options.ends_at(at)
        states = self._callbacks.states_from(found, must_be_whole=must_be_whole)
        return dataclasses.replace(at, callbacks=states)


def check_same_rows(argument: str, rows: Rows | None) -> None:
    """Before a finished fit's history is returned. `None` if its checkpoint has no reading."""
    if rows is Rows.OTHER:
        raise ModelError(
            f"The fit in `model_dir` is finished, but the creator passed as `{argument}` now gives "
            f"other rows. If its files are new, {_NAME_THE_FILES}. If it only draws at random, "
            'give its generators a seed, or pass `resume="force"`.'
        )
    if rows is not Rows.SAME:
        cause = "The checkpoint lacks a checksum of its rows"
        if rows is Rows.SAME_LABELS:
            cause = "Its labels are the same, but its features are random"
        warn(
            "The fit in `model_dir` is finished, so this call trains nothing. The creator passed "
            f"as `{argument}` could not be compared in full. {cause}. If its files are new, "
            f"{_NAME_THE_FILES}."
        )


def _is_finished(found: Checkpoint) -> bool:
    """Whether its fit had reached its own end. Before version 4, that is not known."""
    epochs = found.lineage.epochs if found.lineage else None
    return found.position.stopped or (epochs is not None and found.position.epoch >= epochs)


def _is_in_an_old_order(at: TrainingPosition, train: Feed) -> bool:
    return isinstance(train, TableFeed) and train.shuffle and at.order_version != ORDER_VERSION


def _shown(value: Any) -> str:
    return f"{value:.6g}" if isinstance(value, float) else repr(value)


def restarted_epoch(
    at: TrainingPosition, changed: str = "The data or the batch size"
) -> TrainingPosition:
    """A position in the data means nothing once the data has changed."""
    warn(
        f"{changed} has changed since the last checkpoint, so epoch {at.epoch + 1} starts from its "
        "beginning."
    )
    return dataclasses.replace(
        at, step_in_epoch=0, step_in_pass=0, order_version=ORDER_VERSION, metrics=None
    )
