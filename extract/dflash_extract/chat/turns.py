from dflash_extract.masks.turns import UNANSWERED_END as UNANSWERED_END  # noqa: F401, E402  # SHIM
from dflash_extract.masks.turns import choose_answers as choose_answers  # noqa: F401, E402  # SHIM
from dflash_extract.masks.turns import is_to_learn as is_to_learn  # noqa: F401, E402  # SHIM
from dflash_extract.masks.turns import take_served_answers as take_served_answers  # noqa: F401, E402  # SHIM
from dflash_extract.masks.turns import warn_of_unanswered_end as remark_on_unanswered_end  # noqa: F401, E402  # SHIM
