"""Keeps the hashes of plugin runs that gcdbench 0.1.0 stored, whose digests counted comments too."""

from contextlib import suppress
from pathlib import Path

from gcdbench.core import registry
from gcdbench.core.errors import DamagedError
from gcdbench.core.plugins.digests import plugin_digest
from gcdbench.core.plugins.state import state
from gcdbench.store.records import OutputFolder, PlanRecord, Stored


class EarlierDigests(Stored):
    """For a plugin's digest, the digest under which this folder holds runs of the same code."""

    digests: dict[str, str]


def use_stored_plugin_digests(out: Path) -> None:
    """Makes each loaded plugin keep the digest under which `out` already holds its runs.

    Call it after the plugins are loaded and before any run is hashed. The match is noted in the folder,
    since the old digest cannot be computed any more once a comment in the plugin changes.
    """
    state.earlier_digests = {}
    if not registry.plugins():
        return
    folder, file = OutputFolder(out), out / "plugin-digests.json"
    noted, planned = {}, set[str]()
    with suppress(OSError, DamagedError):
        noted = EarlierDigests.read(file).digests
    for path in (*folder.plans(), *folder.validation.plans()):
        with suppress(OSError, DamagedError):
            planned.update(PlanRecord.read(path).plugins.values())
    found = {
        plugin_digest(each): plugin_digest(each, verbatim=True)
        for key, plugin in registry.plugins().items()
        if planned and plugin_digest(key, verbatim=True) in planned
        for each in (key, *plugin.component.uses())
    }
    state.earlier_digests = {new: old for new, old in (found | noted).items() if new}
    if state.earlier_digests != noted:
        with suppress(OSError):  # a folder that is only read, as by `predict`
            EarlierDigests(digests=state.earlier_digests).write(file)
