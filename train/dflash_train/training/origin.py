"""Where a run starts: at random weights, at `--init` or at `--from-checkpoint`. Its settings depend on that."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

from dflash_shared.store.reader import Store
from dflash_train.drafter.config import DrafterConfig
from dflash_train.drafter.model import Drafter
from dflash_train.formats.history import History
from dflash_train.formats.run_folder import Parent, RunInfo
from dflash_train.settings import ResolvedSettings, TrainSettings
from dflash_train.training.continuing import opened_parent, resolve_continued
from dflash_train.training.resolve import resolve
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

    @classmethod
    def open(cls, asked: TrainSettings, store: Store, held: ExitStack, step: int | None = None) -> "Origin":
        """held: keeps the parent's files at hand. step: of the parent, if an earlier command has chosen it."""
        if asked.from_checkpoint:
            parent = held.enter_context(opened_parent(asked, store, step))
            return cls(parent.drafter, parent.history, parent.record, parent_folder=parent.folder)
        saved = starting_drafter(asked, store)
        if saved is None:
            return cls()
        return cls(saved.drafter.config, saved.history, drafter=saved.drafter)

    @classmethod
    def recorded_in(cls, info: RunInfo) -> "Origin":
        return cls(info.start, History.without_documents(info.earlier_stages), info.parent)

    def resolve(self, asked: TrainSettings, store: Store, added: Sequence[Store]) -> ResolvedSettings:
        """Check the settings of a run that starts here, and fill in the rest."""
        if self.parent and self.shape:
            return resolve_continued(asked, self.parent, self.shape, store, added)
        return resolve(asked, store, self.shape, added)
