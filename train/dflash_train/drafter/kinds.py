"""The kinds of drafter. Each successor of DFlash is a subclass of its model, in a file of its own."""

from dflash_train.drafter.dflash2 import DFlash2
from dflash_train.drafter.dspark import DSpark
from dflash_train.drafter.model import Drafter

DRAFTERS: dict[str, type[Drafter]] = {"dflash": Drafter, "dspark": DSpark, "dflash2": DFlash2}
