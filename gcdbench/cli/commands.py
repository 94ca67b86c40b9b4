"""Each command with its options."""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

import gcdbench
from gcdbench import cli
from gcdbench.core.errors import InputError

app = typer.Typer(
    help="A benchmark harness for Generalized Category Discovery.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
cache = typer.Typer(help="List the cache of token banks and primitive models, or prune it.")
app.add_typer(cache, name="cache")

Config = Annotated[
    str, typer.Argument(help="A YAML file, or the name of a bundled config such as quickstart.")
]
Out = Annotated[
    Path | None, typer.Option(metavar="DIR", help="The output folder.", show_default="results/CONFIG")
]
Overrides = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Change a setting. May be repeated.")
]
Plugins = Annotated[
    list[str] | None,
    typer.Option(
        "--plugin", metavar="FILE", help="A Python file or module with components. May be repeated."
    ),
]
Baseline = Annotated[
    list[str] | None,
    typer.Option(
        metavar="KEY=VALUE", help="What rows are compared with. May be repeated.", show_default="ffn=standard"
    ),
]
Published = Annotated[bool, typer.Option("--published", help="Show published scores beside measured ones.")]
Cpus = Annotated[
    float | None,
    typer.Option(help="CPUs for each run, such as 4 or 0.5.", show_default="by cores and memory"),
]
Gpus = Annotated[
    float | None, typer.Option(help="A run's share of a GPU, from 0 to 1.", show_default="1 if there is one")
]


@app.command()
def grid(
    config: Config,
    out: Out = None,
    overrides: Overrides = None,
    plugins: Plugins = None,
    cpus_per_trial: Cpus = None,
    gpus_per_trial: Gpus = None,
    address: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="Join a running Ray cluster. `auto` finds it.")
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Show what would run, and stop.")] = False,
) -> None:
    """Run what is missing of a grid on Ray Tune, and write DIR/leaderboard.csv."""
    if dry_run:
        if address is not None:
            cli.output.warn("A dry run plans for this machine. On the cluster, `precision: auto` may differ.")
            cpus_per_trial = gpus_per_trial = None
        plan = gcdbench.plan(
            config,
            _folder(config, out),
            overrides=overrides or (),
            plugins=plugins or (),
            cpus_per_trial=cpus_per_trial,
            gpus_per_trial=gpus_per_trial,
        )
        cli.output.show_runs(plan)
        cli.output.show_plan(plan)
    else:
        _execute(
            partial(gcdbench.run_grid, address=address),
            config,
            out,
            overrides,
            plugins,
            cpus_per_trial,
            gpus_per_trial,
        )


@app.command()
def run(
    config: Config,
    out: Out = None,
    overrides: Overrides = None,
    plugins: Plugins = None,
    cpus_per_trial: Cpus = None,
    gpus_per_trial: Gpus = None,
) -> None:
    """The same as grid, in this process and without Ray, for debugging."""
    _execute(gcdbench.run, config, out, overrides, plugins, cpus_per_trial, gpus_per_trial)


@app.command()
def status(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="The output folder of a grid.")],
) -> None:
    """Show the done, running, failed and missing runs."""
    cli.upkeep.show_status(gcdbench.status(folder))


@cache.callback(invoke_without_command=True)
def _cache(context: typer.Context) -> None:
    if not context.invoked_subcommand:
        list_cache()


@cache.command("list")
def list_cache() -> None:
    """Show each entry with its size and its last use."""
    cli.upkeep.show_cache(gcdbench.list_cache())


@cache.command()
def prune(
    keys: Annotated[list[str] | None, typer.Argument(metavar="[KEY]...", help="Entries to remove.")] = None,
    older_than: Annotated[
        float | None, typer.Option(metavar="DAYS", min=0, help="Remove entries unused for so long.")
    ] = None,
    everything: Annotated[bool, typer.Option("--all", help="Remove every entry.")] = False,
) -> None:
    """Remove entries, and whatever was set aside as damaged. Those in use stay."""
    cli.upkeep.show_pruned(
        gcdbench.prune_cache(*keys or (), older_than=0 if everything else older_than), gcdbench.list_cache()
    )


@app.command()
def leaderboard(
    folders: Annotated[list[Path], typer.Argument(metavar="DIR...", help="Output folders of grids.")],
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also write it, as .csv, .md or .tex.")
    ] = None,
    baseline: Baseline = None,
    published: Published = False,
) -> None:
    """Show the runs of some output folders, one row a configuration, with differences from a baseline."""
    cli.output.show_leaderboard(
        gcdbench.leaderboard(*folders, out=out, baseline=baseline or (), published=published)
    )
    if out:
        cli.output.say(f"Wrote {out}")


@app.command()
def report(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="The output folder of a grid.")],
    baseline: Baseline = None,
    published: Published = False,
    run: Annotated[
        str | None, typer.Option(metavar="HASH", help="The run to look inside.", show_default="a ConGCD run")
    ] = None,
    analyses: Annotated[
        bool, typer.Option(help="Run its network on some of its images, and show those.")
    ] = True,
    figures: Annotated[str, typer.Option(metavar="png|pdf", help="The format of DIR/figures/.")] = "png",
    plugins: Plugins = None,
) -> None:
    """Write DIR/report.html, one page with the leaderboard, the differences and the paper's figures."""
    written = gcdbench.write_report(
        folder,
        baseline=baseline or (),
        published=published,
        run=run,
        analyses=analyses,
        figures=figures,
        plugins=plugins or (),
    )
    if written.omitted:
        cli.output.warn(f"no network was analysed. {written.omitted}")
    cli.output.say(f"Wrote {folder / written.page.name}, and its figures to {folder / written.figures.name}")


@app.command()
def data(
    name: Annotated[str, typer.Argument(help="A dataset, such as cub.")],
    root: Annotated[Path | None, typer.Option(metavar="DIR", help="Where it is, or is to go.")] = None,
    overrides: Overrides = None,
    plugins: Plugins = None,
    download: Annotated[bool, typer.Option(help="Download what is public, if DIR lacks it.")] = True,
) -> None:
    """Download a dataset where that is possible, check the copy and show its split."""
    with _as_typed({"dataset.root": "--root"}), cli.progress.ProgressDisplay() as display:
        report = gcdbench.prepare_data(
            name, root, overrides=overrides or (), plugins=plugins or (), download=download, _watcher=display
        )
    cli.findings.show_data(name, report)


@app.command()
def discover(
    images: Annotated[
        Path, typer.Argument(help="A folder of class folders and `unlabelled`, a CSV or an .npz.")
    ],
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="The output folder.", show_default="results/IMAGES")
    ] = None,
    classes: Annotated[
        int | None,
        typer.Option(metavar="N", min=1, help="Known and novel classes together.", show_default="estimated"),
    ] = None,
    overrides: Overrides = None,
    plugins: Plugins = None,
) -> None:
    """Find the categories in your own images, and write DIR/assignments.csv and DIR/gallery.html."""
    folder = _folder(str(images.absolute()), out)
    with (
        _as_typed({"dataset.root": "IMAGES", "num_classes": "--classes"}),
        cli.progress.ProgressDisplay() as display,
    ):
        found = gcdbench.discover(
            images,
            folder,
            classes=classes,
            overrides=overrides or (),
            plugins=plugins or (),
            _watcher=display,
        )
    cli.findings.show_discovery(found, folder)


@app.command()
def predict(
    run: Annotated[Path, typer.Argument(help="The folder that `discover` wrote, or a run as DIR/runs/HASH.")],
    images: Annotated[Path, typer.Argument(help="An image, a folder of images, a CSV or an .npz.")],
    out: Annotated[Path, typer.Option(metavar="FILE", help="The CSV to write.")] = Path("predictions.csv"),
    weights: Annotated[
        Path | None, typer.Option(help="The run's backbone weights, if they have moved.")
    ] = None,
    plugins: Plugins = None,
) -> None:
    """Assign new images to the categories of a finished run."""
    with (
        _as_typed({"dataset.root": "IMAGES", "backbone.weights": "--weights"}),
        cli.progress.ProgressDisplay() as display,
    ):
        found = gcdbench.predict(run, images, out, weights=weights, plugins=plugins or (), _watcher=display)
    cli.findings.show_prediction(found, out)


@app.command("list")
def list_components(
    kind: Annotated[str | None, typer.Argument(help="One kind, such as ffn, to see its parameters.")] = None,
    plugins: Plugins = None,
) -> None:
    """Show the datasets, backbones, methods, FFN variants, evaluators, estimators and augmentations."""
    cli.components.show_list(
        gcdbench.list_components(kind, plugins=plugins or ()), with_parameters=kind is not None
    )


@app.command()
def new(
    kind: Annotated[str, typer.Argument(help="What to write, such as method or ffn.")],
    name: Annotated[str, typer.Argument(help="Its name in configs.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where to write.")] = Path(),
) -> None:
    """Write NAME.py, a small working component, and NAME.yaml, which compares it with a baseline."""
    cli.components.show_new(*gcdbench.new_component(kind, name, out))


@app.command()
def check(
    name: Annotated[str, typer.Argument(help="A component, such as simgcd.")],
    plugins: Plugins = None,
    kind: Annotated[str | None, typer.Option(help="If several kinds have that name.")] = None,
    overrides: Overrides = None,
) -> None:
    """Run a component's contract on tiny made-up data."""
    results = gcdbench.check(name, kind=kind, plugins=plugins or (), overrides=overrides or ())
    cli.components.show_checks(results)
    if any(result.state == "failed" for result in results):
        raise typer.Exit(1)


@app.command()
def schema(
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write it there, in place of printing it.")
    ] = None,
    plugins: Plugins = None,
) -> None:
    """Give the JSON Schema of a config, with which an editor completes and checks YAML."""
    content = gcdbench.config_schema(plugins=plugins or (), out=out)
    print(f"Wrote {out}" if out else json.dumps(content, indent=1))


def _folder(config: str, out: Path | None) -> Path:
    return out or Path("results") / Path(config).stem


@contextmanager
def _as_typed(arguments: Mapping[str, str]) -> Iterator[None]:
    """In a command without a config, an error names the argument that stands for the setting."""
    try:
        yield
    except InputError as error:
        setting, colon, rest = str(error).partition(": ")
        raise InputError(arguments.get(setting, setting) + colon + rest) from None


def _execute(
    function: Callable[..., "gcdbench.Outcome"],
    config: str,
    out: Path | None,
    overrides: list[str] | None,
    plugins: list[str] | None,
    cpus: float | None,
    gpus: float | None,
) -> None:
    folder = _folder(config, out)
    with cli.progress.ProgressDisplay() as display:
        outcome = function(
            config,
            folder,
            overrides=overrides or (),
            plugins=plugins or (),
            cpus_per_trial=cpus,
            gpus_per_trial=gpus,
            _watcher=display,
        )
    cli.output.show_outcome(outcome, display.labels, folder)
    if outcome.failures:
        raise typer.Exit(1)
