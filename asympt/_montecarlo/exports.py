from .external import External  # noqa: F401
from .simulate import simulate  # noqa: F401
from .study import Study, load_study  # noqa: F401
