"""Keeps the source of each plugin in the output folder, so that a row can be traced to its code."""

import linecache
from collections.abc import Mapping
from pathlib import Path

from gcdbench.core import registry
from gcdbench.core.files import write_text
from gcdbench.core.plugins.digests import plugin_code


def keep_sources(plugins: Mapping[str, str], out: Path) -> None:
    """Writes `out/plugins/KIND-NAME-DIGEST/`, for some digests by `KIND NAME`. Nothing ever imports it."""
    for (kind, name), plugin in registry.plugins().items():
        if not (digest := plugins.get(f"{kind} {name}")):
            continue
        modules = plugin_code((kind, name)).modules
        files = {
            Path(*module_name.split("."), "__init__.py")
            if module.folders
            else Path(*module_name.split(".")[:-1], Path(module.path).name): module.text
            for module_name, module in modules.items()
        }
        if plugin.module not in modules and plugin.execution:  # a script, or a notebook's cell
            files[Path("__main__.py")] = "".join(linecache.getlines(plugin.execution.co_filename))
        for file, text in files.items():
            if text and not (path := out / "plugins" / f"{kind}-{name}-{digest}" / file).exists():
                write_text(path, text)
