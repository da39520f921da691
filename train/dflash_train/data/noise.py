from dflash_train.schedules import noise_level as noise_level  # noqa: F401, E402, RUF100  # SHIM
from dflash_train.schedules import noise_ramp_steps as noise_ramp_steps  # noqa: F401, E402, RUF100  # SHIM
