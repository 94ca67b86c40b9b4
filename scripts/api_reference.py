"""An MkDocs hook that lists the names of the two large public modules for mkdocstrings, sorted by topic."""

import inspect
import json
from typing import Any

import gcdbench
from gcdbench import extend

# Each section of gcdbench.extend has the names from these modules. The longest match decides.
_TOPICS = {
    "Every component": ["gcdbench", "pathlib"],
    "Methods and add-ons": ["gcdbench.methods.base", "gcdbench.config.parents", "gcdbench.components"],
    "Built-in methods": ["gcdbench.methods"],
    "FFNs and upstream stages": ["gcdbench.components.ffn", "gcdbench.components.upstream"],
    "Evaluators and estimators": [
        f"gcdbench.components.{m}" for m in ("evaluators", "estimators", "readers")
    ],
    "Datasets and augmentations": ["gcdbench.data"],
    "Backbones": ["gcdbench.components.backbones"],
}
# The base classes lead their sections.
_FIRST = ("register", "Method", "Addon", "FFN", "Evaluator", "Estimator", "Dataset", "Backbone")


def on_page_markdown(markdown: str, page: Any, **_: Any) -> str:
    if page.file.src_uri == "api/gcdbench.md":
        return markdown + _sections(gcdbench, ["Functions", "Classes", "Errors and warnings"], _kind_of)
    if page.file.src_uri == "api/extend.md":
        return markdown + _sections(extend, list(_TOPICS), _topic_of)
    return markdown


def _kind_of(value: Any) -> str | None:
    if inspect.isclass(value):
        return "Errors and warnings" if issubclass(value, Exception) else "Classes"
    return None if inspect.ismodule(value) else "Functions"


def _topic_of(value: Any) -> str | None:
    topics = {module: title for title, modules in _TOPICS.items() for module in modules}
    return topics.get(max(filter(value.__module__.startswith, topics), key=len, default=""))


def _sections(module: Any, titles: list[str], title_of: Any) -> str:
    names = [*(name for name in _FIRST if module is extend), *module.__all__]
    values = {name: getattr(module, name) for name in names}
    text = ""
    for title in titles:
        text += f"\n## {title}\n"
        for name in (name for name, value in values.items() if title_of(value) == title):
            options = {
                "show_root_heading": True,
                "show_root_full_path": False,
                "heading_level": 3,
                "inherited_members": _members_of_private_bases(values[name], list(values.values())),
            }
            text += f"\n::: {module.__name__}.{name}\n    options: {json.dumps(options)}\n"
    return text


def _members_of_private_bases(value: Any, public: list[Any]) -> list[str]:
    """Lists what a class inherits from those of its bases that have no entry of their own."""
    bases = value.__mro__[1:] if inspect.isclass(value) else ()
    shown_elsewhere = {ancestor for base in bases if base in public for ancestor in base.__mro__}
    private = [b for b in bases if b.__module__.startswith("gcdbench.") and b not in shown_elsewhere]
    return [name for base in private for name in vars(base) if not name.startswith(("_", "model_", "Params"))]
