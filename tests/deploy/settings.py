import os
from unittest import mock

from tokenloom.config import EngineConfig, ServerConfig


def settings_from(variables):
    """What the server makes of an environment. Each TOKENLOOM_* variable must be one that it reads."""
    kinds = (EngineConfig, ServerConfig)
    known = {f"TOKENLOOM_{name.upper()}" for kind in kinds for name in kind.__dataclass_fields__}
    assert {name for name in variables if name.startswith("TOKENLOOM_")} <= known
    with mock.patch.dict(os.environ, variables, clear=True):
        return [kind.from_environment() for kind in kinds]
