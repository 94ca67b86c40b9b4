"""Carries this process's plugins to the trials, which may be on machines that have none of their files.

Files travel as text, and classes from a script or a notebook by cloudpickle. Both are made by this process.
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
from gcdbench.core.plugins.modules import Module, serve

_unpacked = False


class Parcel(BaseModel, frozen=True):
    kind: str
    name: str
    module: str
    digest: str
    pickled: str


class Shipment(BaseModel, frozen=True):
    modules: dict[str, Module] = {}
    parcels: list[Parcel] = []
    needed: list[tuple[str, str]] = []

    @classmethod
    def of(cls, specs: Iterable[RunSpec]) -> "Shipment":
        """All plugins, since a recipe may bring one that no spec names. Only those named must survive."""
        named = {(kind, getattr(spec, kind).name) for spec in specs for kind in registry.KINDS}
        named |= {used for key in named for used in registry.get(*key).uses()}
        modules, parcels = dict[str, Module](), []
        for (kind, name), plugin in registry.plugins().items():
            try:
                pickled = base64.b64encode(cloudpickle.dumps(registry.get(kind, name))).decode()
            except Exception as error:  # whatever the values that it uses raise
                if (kind, name) not in named:
                    continue
                raise InputError(
                    f"{plugin.place}: the {kind} '{name}' cannot be sent to Ray's trials ({error}). Make "
                    "such an object inside the class, or move the class to a file under `plugins`."
                ) from None
            code = registry.code(kind, name)
            modules |= code.modules
            parcels.append(
                Parcel(kind=kind, name=name, module=plugin.module, digest=code.digest, pickled=pickled)
            )
        return cls(modules=modules, parcels=parcels, needed=sorted(named & registry.plugins().keys()))

    def unpack(self) -> None:
        """Once in a trial's process. A plugin that fails to load there is an error when it is asked for."""
        global _unpacked
        if _unpacked:
            return
        _unpacked = True
        registry.close()
        serve(self.modules)
        adopted = []
        for parcel in self.parcels:
            with (
                warnings.catch_warnings(action="ignore", category=PluginWarning),
                registry.loading(parcel.name, parcel.module),
            ):
                adopted.append((parcel, pickle.loads(base64.b64decode(parcel.pickled))))
        for parcel, component in adopted:
            registry.adopt(parcel.kind, parcel.name, component, parcel.module, parcel.digest)

    def faults(self) -> list[str]:
        """Why needed plugins do not load in this process."""
        self.unpack()
        return [registry.broken[name] for _, name in self.needed if name in registry.broken]
