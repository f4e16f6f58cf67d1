from .study import Study, simulate  # noqa: F401
