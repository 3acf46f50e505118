"""Keeps one `fit` in a `model_dir`, and takes it up again in a later program."""

import dataclasses
import datetime
import functools
import hashlib
import os
import uuid
import zlib
from collections.abc import Mapping
from numbers import Number
from typing import Any

import numpy as np

from orcalike.checkpoint.format import Checkpoint, Lineage
from orcalike.checkpoint.manager import KEPT, CheckpointManager
from orcalike.data.batches.creator_feed import CreatorFeed
from orcalike.data.batches.shuffle import ORDER_VERSION
from orcalike.data.batches.steps import Feed
from orcalike.data.columns.checksum import is_same_data
from orcalike.distributed.fit_plan import FitOptions, TrainingPosition
from orcalike.driver.model_store import ModelStore
from orcalike.errors import ModelError, warn
from orcalike.io import locations, storage
from orcalike.model.hyperparameters import hyperparameters
from orcalike.model.signature import map_leaves
from orcalike.model.state import ModelState
from orcalike.utils.redaction import redacted

_ANOTHER_MODEL = (
    "is from a different model: its layers, its weights' shapes or its optimizer differ from what "
    "`model_creator` builds."
)
_ELSEWHERE = "Use another `model_dir`, or leave out `resume=True` to replace it."


@dataclasses.dataclass(frozen=True)
class Resumption:
    """Where a fit goes on. `first_pass` is `None` if the checkpoint is from a later fit."""

    position: TrainingPosition
    first_pass: int | None


class Checkpointing:
    """An estimator's checkpoints in its `model_dir`. `seed` is the one that the user gave."""

    def __init__(self, model_dir: str, store: ModelStore, seed: int | None) -> None:
        # Apart, so that a program that runs again finds each fit's own checkpoints.
        if stage := len(store.factory.changes):
            model_dir = locations.join(model_dir, f"recompiled-{stage}")
        self._manager, self._store, self._seed = CheckpointManager(model_dir), store, seed
        self.wait, self._is_ours = self._manager.wait, False
        self._run: str | None = None  # until a checkpoint has been written or resumed from
        self._found: Checkpoint | None = None
        self._finished_fits: list[dict[str, Any]] = []
        self._has_returned_newest = False

    @functools.cached_property
    def _hyperparameters(self) -> dict[str, Any]:
        """First read before any state is restored, which would bring its own learning rate."""
        seed = {} if self._seed is None else {"seed": self._seed}
        return hyperparameters(self._store.model) | seed

    def begin(self, *, resume: bool, data_config: Mapping[str, Any] | None) -> None:
        """With `resume`, it gives the model the state of this run's newest checkpoint."""
        storage.check_writable(self._manager.directory, "model_dir")
        self._hyperparameters  # noqa: B018
        self._resumes, self._config = resume, _digests(self._store.factory.config, data_config)
        self._found = self._restore_newest() if resume else None
        if not resume and not self._is_ours and self._manager.numbers():
            warn(
                f"{redacted(self._manager.directory)} holds checkpoints of an earlier run, "
                f"which this run's first {KEPT} will replace. To continue from them, pass "
                "`resume=True`."
            )
        self._is_ours = True

    def resumption(
        self, train: Feed, options: FitOptions, callbacks: list[str]
    ) -> Resumption | None:
        """Returns `None` if the fit begins anew, from the weights that the model has now."""
        self._fit = {"data": train.fingerprint, "config": self._config, "epochs": options.epochs}
        if (found := self._found) is None:
            return None
        at, lineage, number = found.position, found.lineage, len(self._finished_fits)
        for earlier in lineage.earlier_fits[number : number + 1] if lineage else ():
            if self._fit.items() <= earlier.items():
                warn(
                    "This fit was finished before the restart, so it trains nothing. The model has "
                    "the weights of the newest checkpoint, which is from a later fit."
                )
                return Resumption(dataclasses.replace(at, history=earlier["history"]), None)
        before = lineage.config if lineage else self._config
        changed = [f"`{n}`" for n in before | self._config if before.get(n) != self._config.get(n)]
        if not options.ends_at(at):
            if changed:
                warn(f"The fit goes on from its checkpoint, though {', '.join(changed)} changed.")
            return Resumption(
                resumed_position(found, train.fingerprint, callbacks), found.first_pass
            )
        changed += ["the data or the batch size"] * (
            not is_same_data(found.data, train.fingerprint)
        )
        if changed or self._has_returned_newest:
            if not self._has_returned_newest:
                warn(
                    f"The fit in `model_dir` is finished, and {', '.join(changed)} has changed. So "
                    "this is a new fit, which starts from that one's weights. To start from "
                    "scratch, use another `model_dir`."
                )
            passes = max(self._store.remembered.passes, at.next_pass)
            self._store.remembered = dataclasses.replace(self._store.remembered, passes=passes)
            return None
        if isinstance(train, CreatorFeed):
            warn(
                "The fit in `model_dir` is finished, so this call trains nothing and returns its "
                "history. A change in a data creator's rows cannot be seen. If they are new, name "
                "them in `data_config`, or use another `model_dir`."
            )
        return Resumption(resumed_position(found, train.fingerprint, callbacks), found.first_pass)

    def keep(self, at: TrainingPosition, first_pass: int, callbacks: list[str], data: str) -> None:
        self._run, self._has_returned_newest = self._run or uuid.uuid4().hex, False
        lineage = Lineage(
            run=self._run,
            hyperparameters=self._hyperparameters,
            config=self._config,
            earlier_fits=list(self._finished_fits),
        )
        details = {"position": at, "first_pass": first_pass, "callbacks": callbacks, "data": data}
        self._manager.add(self._store.checkpoint(**details, lineage=lineage))

    def end(self, at: TrainingPosition, *, has_run: bool) -> None:
        """Notes that the fit has returned its result."""
        self._has_returned_newest = has_run
        if self._resumes:
            self._finished_fits.append({**self._fit, "history": at.history})

    def _restore_newest(self) -> Checkpoint | None:
        refusals = []
        for found, name in self._manager.newest_first():
            if (refusal := self._why_not(found, name)) is not None:
                refusals.append(refusal)
            elif found.lineage is not None or not refusals:
                try:
                    if not self._has_returned_newest:  # or the model may be further than it
                        self._store.restore(found)
                except ModelError:
                    raise ModelError(f"{name} {_ANOTHER_MODEL} {_ELSEWHERE}") from None
                self._run = found.lineage.run if found.lineage else None
                return dataclasses.replace(found, state=ModelState())  # which the store has now
        if refusals:
            raise ModelError(f"{refusals[0]} {_ELSEWHERE}")
        return None

    def _why_not(self, found: Checkpoint, name: str) -> str | None:
        if found.layers != self._store.layer_classes:
            return f"{name} {_ANOTHER_MODEL}"
        if self._run is not None:
            is_own = found.lineage is not None and found.lineage.run == self._run
            return None if is_own else f"{name} is from another run, which has replaced this one's."
        then, now = found.lineage.hyperparameters if found.lineage else {}, self._hyperparameters
        # A name that only one has may be another version's of Keras.
        differing = [n for n in now if n in then and repr(then[n]) != repr(now[n])]
        changes = [f"`{n}` was {_shown(then[n])} and is {_shown(now[n])}" for n in differing[:3]]
        if not changes:
            return None
        return (
            f"{name} is from a run with other settings: {'; '.join(changes)}. To train its weights "
            "in another way, resume with its settings and then call `recompile`."
        )


def _shown(value: Any) -> str:
    return f"{value:.6g}" if isinstance(value, float) else repr(value)


def _digests(config: Mapping[str, Any], data_config: Mapping[str, Any] | None) -> dict[str, str]:
    named = {"config": config, "data_config": data_config or {}}
    return {f"{n}[{key!r}]": _digest(x) for n, one in named.items() for key, x in one.items()}


def _digest(value: Any) -> str:
    """Of other objects only the class counts, since their text may hold an address."""

    def content(part: Any) -> Any:
        if isinstance(part, np.ndarray) and part.dtype != object:
            return part.shape, zlib.crc32(part.tobytes())
        is_plain = isinstance(part, str | bytes | Number | os.PathLike | datetime.date)
        return part if is_plain else type(part).__name__

    return hashlib.sha256(repr(map_leaves(content, value)).encode()).hexdigest()[:16]


def resumed_position(checkpoint: Checkpoint, data: str, callbacks: list[str]) -> TrainingPosition:
    """Returns where a fit with this fingerprint and these classes of callbacks goes on."""
    at = checkpoint.position
    at = at if is_same_data(checkpoint.data, data) else restarted_epoch(at)
    earlier = list(zip(checkpoint.callbacks, at.callbacks or (), strict=True))
    return dataclasses.replace(at, callbacks=[_pop_state(earlier, name) for name in callbacks])


def restarted_epoch(at: TrainingPosition) -> TrainingPosition:
    """A position in the data means nothing once the data has changed."""
    warn(
        "The data or the batch size has changed since the last checkpoint, so epoch "
        f"{at.epoch + 1} starts from its beginning."
    )
    return dataclasses.replace(
        at, step_in_epoch=0, step_in_pass=0, order_version=ORDER_VERSION, metrics=None
    )


def _pop_state(states: list[tuple[str, dict[str, Any]]], class_name: str) -> dict[str, Any]:
    """Callbacks are matched by class, so that one may be added or dropped between runs."""
    position = next((n for n, (name, _) in enumerate(states) if name == class_name), None)
    return {} if position is None else states.pop(position)[1]
