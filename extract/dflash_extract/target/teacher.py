from dflash_extract.engines.teacher import TopKTeacher as TopKTeacher  # noqa: F401, E402  # SHIM
