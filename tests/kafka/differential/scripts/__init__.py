"""The scripts. Each has topics and groups of its own, and runs against a cluster of one node."""

from differential.scripts import (
    access,
    cluster,
    consumer_groups,
    fetch_sessions,
    groups,
    offsets,
    operators,
    quotas,
    reading,
    settings,
    topics,
    transactions,
    writing,
)
from differential.transcript import Script

_MODULES = [
    cluster,
    topics,
    settings,
    writing,
    reading,
    fetch_sessions,
    groups,
    offsets,
    consumer_groups,
    transactions,
    access,
    quotas,
    operators,
]

SCRIPTS: dict[str, Script] = {script.__name__: script for module in _MODULES for script in module.SCRIPTS}
