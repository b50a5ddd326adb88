"""The scripts. Each has topics and groups of its own, and runs against a cluster of one node."""

from differential.scripts import access, cluster, groups, offsets, reading, settings, topics, writing
from differential.transcript import Script

SCRIPTS: dict[str, Script] = {
    script.__name__: script
    for module in (cluster, topics, settings, writing, reading, groups, offsets, access)
    for script in module.SCRIPTS
}
