"""What to fetch, send and delete, as a pure function of the verified states of a run folder and its store.

The rule: a sound checkpoint is never replaced by a damaged or a different one, and is deleted only by the run's own
pruning, once a newer one is safely stored. A run resumes from the newest sound copy, on whichever side.
"""

from collections.abc import Mapping, Set
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from gan_dist.run_storage.backup import index
from gan_dist.run_storage.checkpoint import Record
from gan_dist.run_storage.lineage import Identity, are_related, descends, identity
from gan_dist.run_storage.ranking import best_of_each_protocol
from gan_dist.settings.schema import Resume, annotations, declarations, flag
from gan_dist.settings.training import OutputSettings, PairedSettings


class Copy(NamedTuple):
    """A checkpoint whose checksum is right."""

    digest: str
    record: Record


@dataclass(frozen=True)
class Side:
    run: str = ""
    sound: Mapping[int, Copy] = field(default_factory=dict)
    damaged: Set[int] = frozenset()
    others: Set[int] = frozenset()
    """The steps whose names are taken by files that must stay, such as a checkpoint that a user has renamed."""
    files: Mapping[str, str] = field(default_factory=dict)
    """The digest of each file that is no checkpoint."""
    diverged: Set[Identity] = frozenset()
    pruned: Set[Identity] = frozenset()
    """Of a run folder: the checkpoints that its pruning has deleted."""
    loose: Set[int] = frozenset()
    """Of a store: pruned checkpoints that it has yet to delete. They are older than a sound one, and not verified."""

    @property
    def has_checkpoints(self) -> bool:
        return bool(self.sound or self.damaged or self.others)


@dataclass(frozen=True)
class Plan:
    conflict: str = ""
    """Why the store is not this folder's backup. Then nothing is to be done."""
    run: str = ""
    stored: Mapping[int, Copy] = field(default_factory=dict)
    """The store's checkpoints that the run may resume from."""
    later: int | None = None
    """The store's newest step, if it is past the folder's. Then nothing is sent or deleted."""
    fetch: Set[str] = frozenset()
    send: Set[str] = frozenset()
    delete: Set[str] = frozenset()
    diverged: Set[Identity] = frozenset()


def decide(local: Side, store: Side) -> Plan:
    present = {identity(copy.record) for copy in local.sound.values()}
    diverged = (local.diverged | store.diverged) - present  # a user may take one back, by renaming it
    stored = {step: copy for step, copy in store.sound.items() if identity(copy.record) not in diverged}
    ours, theirs = (copies[max(copies)].record if copies else None for copies in (local.sound, stored))
    if conflict := _other_run(local, store) or _fork(ours, theirs):
        return Plan(conflict)
    run = store.run or local.run
    code = set(filter(index.is_code, store.files))  # it comes whole or not at all, since it is trusted as a whole
    others, code = store.files.keys() - code, set() if "model.py" in local.files else code
    if theirs and (ours is None or theirs.step > ours.step):
        return Plan("", run, stored, theirs.step, _lacking(local, stored, theirs) | others | code, diverged=diverged)
    fetch = _lacking(local, stored, ours) | (others - local.files.keys()) | code if ours else set()
    send = {name for name, digest in local.files.items() if store.files.get(name) != digest}
    send |= {
        index.name_of(step)
        for step, copy in local.sound.items()
        if step not in store.others | store.loose and (step not in stored or _supersedes(copy, stored[step]))
    }
    delete = set(map(index.name_of, _unwanted(local, store, stored))) - send
    return Plan("", run, stored, None, fetch, send, delete, diverged)


def _other_run(local: Side, store: Side) -> str:
    if local.run == store.run != "" or not (store.run or store.has_checkpoints):
        return ""
    if not store.has_checkpoints:  # the same command may begin again on an empty disk
        is_free = index.is_same_command(local.run, store.run) or not (local.run or local.has_checkpoints)
        return "" if is_free else "holds another run, which has yet to save a checkpoint"
    pairs = ((one, other) for one in local.sound.values() for other in store.sound.values())
    is_kin = any(one.digest == other.digest or are_related(one.record, other.record) for one, other in pairs)
    return "holds another run" if local.has_checkpoints and not is_kin else ""


def _fork(ours: Record | None, theirs: Record | None) -> str:
    """Two jobs that went on from one checkpoint with the same settings differ only in rounding, so either will do."""
    if not (ours and theirs) or descends(ours, theirs) or descends(theirs, ours):
        return ""
    one, other = _recipe(ours), _recipe(theirs)
    changes = [f"{flag(name)} {value}" for name, value in other.items() if one.get(name, value) != value]
    return f"holds a copy of this run that went on differently, with {', '.join(changes)}" if changes else ""


def _recipe(record: Record) -> dict[str, Any]:
    """The settings that shape the weights."""
    idle = {name for name, d in declarations(PairedSettings).items() if d.resume is Resume.MACHINE or d.names_data}
    idle |= {*annotations(OutputSettings), "model", "init_from", "stream"}
    return {name: value for name, value in record.settings.items() if name not in idle}


def _lacking(local: Side, stored: Mapping[int, Copy], newest: Record) -> set[str]:
    return {
        index.name_of(step)
        for step, (_, record) in stored.items()
        if step not in local.sound.keys() | local.others
        and descends(newest, record)
        and (record is newest or identity(record) not in local.pruned)
    }


def _supersedes(ours: Copy, theirs: Copy) -> bool:
    """A job may save the same weights again, such as with their score."""
    one, other = ours.record, theirs.record
    is_later = (bool(one.score), one.seconds) > (bool(other.score), other.seconds)
    return is_later and bool(one.lineage) and identity(one) == identity(other)


def _unwanted(local: Side, store: Side, stored: Mapping[int, Copy]) -> set[int]:
    """While uploads lag, the store keeps as many checkpoints as the folder has, and its own best."""
    needed = {max(stored, default=-1), *best_of_each_protocol({step: copy.record for step, copy in stored.items()})}
    gone = local.pruned - {identity(copy.record) for copy in local.sound.values()}
    pruned = sorted(step for step, copy in stored.items() if identity(copy.record) in gone and step not in needed)
    spare = max(0, len(stored) - len(local.sound))
    damaged = store.damaged & {step for step, _ in gone}
    return {*pruned[:spare], *damaged, *store.loose, *(store.sound.keys() - stored.keys())}
