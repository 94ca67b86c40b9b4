"""Sends this process's plugins to Ray's trials, which may run on machines that have none of their files.

Files travel as text, and classes from a script or a notebook by cloudpickle. This process makes both.
"""

import base64
import pickle
import warnings
from collections.abc import Iterable

import cloudpickle
from pydantic import BaseModel

from gcdbench.config.spec import RunSpec
from gcdbench.core import registry
from gcdbench.core.errors import InputError, PluginWarning
from gcdbench.core.plugins.digests import plugin_code
from gcdbench.core.plugins.failures import importing
from gcdbench.core.plugins.modules import import_from
from gcdbench.core.plugins.state import Code, Key, Plugin, Snapshot, state


class PickledPlugin(BaseModel, frozen=True):
    key: Key
    module: str
    digest: str
    imports: list[str]
    pickled: str


class Shipment(BaseModel, frozen=True):
    """All that a trial needs in order to have the same plugins, with the same hashes."""

    modules: Snapshot = {}
    plugins: list[PickledPlugin] = []
    needed: list[Key] = []
    """The plugins that the runs name."""

    @classmethod
    def of(cls, specs: Iterable[RunSpec]) -> "Shipment":
        """Packs every plugin, since a recipe may bring in one that no spec names."""
        named = {(kind, params.name) for spec in specs for kind, params in spec.components()}
        named |= {used for key in named for used in registry.get(*key).uses()}
        modules, plugins = Snapshot(), []
        for key, plugin in registry.plugins().items():
            try:
                pickled = base64.b64encode(cloudpickle.dumps(plugin.component)).decode()
            except Exception as error:  # whatever the values that it uses raise
                if key not in named:
                    continue
                raise InputError(
                    f"{plugin.place}: the {key[0]} '{key[1]}' cannot be sent to Ray's trials ({error}). Make "
                    "such an object inside the class, or move the class to a file under `plugins`."
                ) from None
            code = plugin_code(key)
            modules |= code.modules
            plugins.append(
                PickledPlugin(
                    key=key,
                    module=plugin.module,
                    digest=code.digest,
                    imports=sorted(code.imports),
                    pickled=pickled,
                )
            )
        needed = sorted(named & registry.plugins().keys())
        return cls(modules=modules, plugins=plugins, needed=needed)

    def unpack(self) -> None:
        """Registers the plugins in a trial's process. One that fails to load is an error when it is used."""
        if state.in_trial:
            return
        state.in_trial = True
        import_from(self.modules)
        plugins = {}
        for each in self.plugins:
            with (
                warnings.catch_warnings(action="ignore", category=PluginWarning),
                importing(" ".join(each.key), each.module),
            ):
                component = pickle.loads(base64.b64decode(each.pickled))
                code = Code(each.digest, {}, frozenset(each.imports))
                plugins[each.key] = Plugin(component, each.module, code=code)
        state.plugins |= plugins

    def faults(self) -> list[str]:
        """Returns the error of each needed plugin that fails to load in this process."""
        self.unpack()
        return [state.broken[label] for label in map(" ".join, self.needed) if label in state.broken]
