"""An MkDocs hook that lists the package's functions, classes and errors for mkdocstrings, in that order."""

import inspect
from typing import Any

import gcdbench


def on_page_markdown(markdown: str, page: Any, **_: Any) -> str:
    if page.file.src_uri != "api/gcdbench.md":
        return markdown
    sections: dict[str, list[str]] = {"Functions": [], "Classes": [], "Errors and warnings": []}
    for name in gcdbench.__all__:
        value = getattr(gcdbench, name)
        if inspect.isclass(value):
            sections["Errors and warnings" if issubclass(value, Exception) else "Classes"].append(name)
        elif not inspect.ismodule(value):
            sections["Functions"].append(name)
    options = "    options: {show_root_heading: true, show_root_full_path: false, heading_level: 3}"
    for title, names in sections.items():
        markdown += f"\n## {title}\n" + "".join(f"\n::: gcdbench.{name}\n{options}\n" for name in names)
    return markdown
