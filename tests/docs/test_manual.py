"""The manual builds, its links lead somewhere, and its commands have the options that it shows."""

import re
import subprocess
import sys
from inspect import ismodule
from pathlib import Path

import pytest
import typer.main

import gcdbench
from gcdbench.cli.commands import app
from gcdbench.config.spec import TrainingSpec
from pages import PAGES, commands
from support import ROOT


@pytest.mark.slow
def test_it_builds_strictly_with_every_setting_and_public_name_and_loads_nothing_from_other_hosts():
    subprocess.run(
        [sys.executable, "-m", "mkdocs", "build", "-f", ROOT / "mkdocs.yml", "-d", Path("site").resolve()],
        check=True,
    )
    page = Path("site/reference/index.html").read_text(encoding="utf-8")
    for component in gcdbench.list_components():
        prefix = f"addons.{component.name}" if component.kind == "addon" else component.kind
        assert all(f"<code>{prefix}.{path}</code>" in page for path in component.parameters)

    pages = "".join(path.read_text(encoding="utf-8") for path in Path("site").rglob("*.html"))
    names = [f"gcdbench.{name}" for name in gcdbench.__all__ if not ismodule(getattr(gcdbench, name))]
    for module in gcdbench.__all__:
        names += [f"gcdbench.{module}.{name}" for name in getattr(getattr(gcdbench, module), "__all__", ())]
    names += ["gcdbench.extend.Method.before_epoch", "gcdbench.extend.Addon.before_epoch"]  # inherited hooks
    assert [name for name in names if f'id="{name}"' not in pages] == ["gcdbench.extend.Field"]  # pydantic's
    assert re.findall(r'<(?:link|script|img|iframe)\b[^>]*"(?:https?:)?//[^>]*>', pages) == []


def test_no_link_leads_to_a_page_that_only_a_build_makes_or_fills():
    targets = [
        (page.parent / target).resolve()
        for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"))
        for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text(encoding="utf-8"))
    ]
    assert [each for each in targets if not each.exists() or each.parent == ROOT / "docs" / "api"] == []


def test_every_section_lists_its_settings_without_the_manual(cli):
    sections = gcdbench.list_settings()
    assert sections.keys() >= {"config", "training", "select", "search"}
    assert sections["training"].keys() == {f"training.{name}" for name in TrainingSpec.model_fields}
    for section, settings in sections.items():
        status, said = cli("list", section)
        assert (status, [key for key in settings if f"{key} = " not in said]) == (0, [])
        assert all(description for _, description in settings.values())
    assert "training" in cli("list")[1].splitlines()[-1]
    assert "Did you mean 'training'" in cli("list", "trainng")[1]


def test_every_command_has_the_options_that_it_is_shown_with():
    group, shown = typer.main.get_command(app), [command for page in PAGES for command in commands(page)]
    assert len(shown) > 20
    for name, *arguments in shown:
        assert group.commands[name].make_context(name, arguments).params
