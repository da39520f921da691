"""Where a run starts: at random weights, at `--init` or at `--from-checkpoint`. Its settings depend on that."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

from dflash_shared.store.reader import Store
from dflash_train.data.selection import Constraints, Selection
from dflash_train.drafter.config import DrafterConfig
from dflash_train.drafter.model import Drafter
from dflash_train.formats.history import History, read_history
from dflash_train.formats.run_folder import Parent, RunInfo
from dflash_train.settings import ResolvedSettings, TrainSettings
from dflash_train.training.continuing import opened_parent, resolve_continued
from dflash_train.training.resolve import resolve, select
from dflash_train.training.warm_start import starting_drafter


@dataclass
class Origin:
    """What a run starts from. With the defaults, that is random weights."""

    shape: DrafterConfig | None = None
    history: History = field(default_factory=History)
    parent: Parent | None = None  # of `--from-checkpoint`
    # The weights, which a run that has a checkpoint of its own does not need.
    drafter: Drafter | None = None  # of `--init`
    parent_folder: Path | None = None
    has_recorded_draw: bool = False  # see `RunInfo`

    @classmethod
    def open(cls, asked: TrainSettings, store: Store, held: ExitStack, step: int | None = None) -> "Origin":
        """held: keeps the parent's files at hand. step: of the parent, if an earlier command has chosen it."""
        if asked.from_checkpoint:
            parent = held.enter_context(opened_parent(asked, store, step))
            return cls(parent.drafter, parent.history, parent.record, None, parent.folder, parent.has_recorded_draw)
        saved = starting_drafter(asked, store)
        if saved is None:
            return cls()
        return cls(saved.drafter.config, saved.history, drafter=saved.drafter)

    @classmethod
    def recorded_in(cls, folder: Path, info: RunInfo) -> "Origin":
        """The hashes in a run's folder are its own too, but it has held out none that it trains on."""
        history = read_history(folder, info.earlier_stages)
        return cls(info.start, history, info.parent, has_recorded_draw=info.has_recorded_draw)

    @property
    def constraints(self) -> Constraints:
        is_recorded = self.has_recorded_draw and len(self.history.trained)
        return Constraints(self.history.held_out, self.history.trained if is_recorded else None)

    def resolve(self, asked: TrainSettings, stores: Sequence[Store]) -> tuple[ResolvedSettings, Selection]:
        """Check the settings of a run that starts here, fill in the rest, and choose its documents."""
        if self.parent and self.shape:
            return resolve_continued(asked, self.parent, self.shape, stores, self.constraints)
        selection = select(stores, asked, self.constraints)
        return resolve(asked, stores[0], self.shape, selection), selection
