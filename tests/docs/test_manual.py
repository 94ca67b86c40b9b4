"""The manual builds, and its commands work. The tutorial and the Python page have their own tests."""

import re
import shlex
import subprocess
import sys
from inspect import ismodule
from pathlib import Path

import pytest
import typer.main

import gcdbench
from gcdbench.cli.commands import app
from support import ROOT, code_blocks, tiny_config, tiny_overrides
from trees import encoded, noise, write

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]


def commands(page):
    """Without their optional parts."""
    text = "".join(code_blocks(page, "sh")).replace("\\\n", " ")
    lines = re.findall(r"(?m)^(?:scripts/|exec )?gcdbench (.*)", text)
    return [shlex.split(re.sub(r" \[--.*?\]", "", line), comments=True) for line in lines]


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


def test_the_readmes_links_lead_somewhere():
    targets = re.findall(r"\]\(([^)#]+)", (ROOT / "README.md").read_text(encoding="utf-8"))
    assert [target for target in targets if not (ROOT / target).exists()] == []


def test_every_command_has_the_options_that_it_is_shown_with():
    group, shown = typer.main.get_command(app), [command for page in PAGES for command in commands(page)]
    assert len(shown) > 20
    for name, *arguments in shown:
        assert group.commands[name].make_context(name, arguments).params


@pytest.mark.slow
@pytest.mark.parametrize("page", ["README.md", "docs/own-images.md"])
def test_a_pages_commands_run_at_a_tiny_size(page, cli):
    Path("mine.yaml").write_text(code_blocks("README.md", "yaml")[0])
    Path("confident.py").write_text(code_blocks("README.md", "python")[0])
    for seed in range(24):
        write(f"photos/{['cat', 'owl', 'unlabelled'][seed % 3]}/{seed}.png", encoded(noise(seed)))
    write("new-photos/a.png", encoded(noise(99)))
    gcdbench.run(tiny_config(grid={"method": ["frozen", "simgcd"]}), "results/quickstart")
    for name, *arguments in commands(ROOT / page):
        smaller = tiny_overrides() if name in ("grid", "discover") else []
        if name == "grid":  # Ray has its own tests
            name = "grid" if "--dry-run" in arguments else "run"
            smaller += ["dataset=digits"]
            if "--set" not in arguments:  # A command that narrows its grid is small already.
                smaller += [
                    "ffn.primitives.epochs=1",
                    "ffn.fit.steps=1",
                    "grid={method: [simgcd], ffn: [standard, consensus]}",
                ]
        elif name in ("discover", "report"):
            smaller = [each for each in smaller if not each.startswith("dataset")]
            arguments += ["--no-analyses"] if name == "report" else []
        status, said = cli(name, *arguments, *(word for each in smaller for word in ("--set", each)))
        assert status == 0, said
