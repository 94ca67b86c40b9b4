"""The README's and the guides' own configs, code and commands.

Each config keeps its dataset, which is a made-up folder in that dataset's layout. It is planned exactly as
it is written, and run on a tiny backbone.
"""

from itertools import pairwise
from pathlib import Path

import pandas as pd
import pytest

import gcdbench
from gcdbench.config.grid import GridSpec
from gcdbench.core.settings import flatten
from pages import call, choices, commands, follow, save_files
from support import ROOT, code_blocks, tiny_overrides
from trees import class_names, encoded, noise, write

ADDON, ABLATION = "docs/guides/addon.md", "docs/guides/ablation.md"
TABLES = "docs/guides/leaderboard.md"
GUIDES = [str(path.relative_to(ROOT)) for path in sorted(ROOT.glob("docs/guides/*.md"))]
TINY = [each for each in tiny_overrides() if not each.startswith("dataset")]
QUICK_FFN = ["ffn.primitives.epochs=1", "ffn.primitives.decoder_width=16", "ffn.fit.steps=1"]


@pytest.fixture(scope="module")
def made_up_data(tmp_path_factory):
    """All classes of CUB and of Cars, with two different training images of each."""
    data = tmp_path_factory.mktemp("data")
    cub = data / "cub" / "CUB_200_2011"
    birds = [(label, f"{name}/{n}.jpg") for label, name in enumerate(class_names("cub"), 1) for n in range(2)]
    columns = {
        "images.txt": [file for _, file in birds],
        "image_class_labels.txt": [label for label, _ in birds],
        "train_test_split.txt": [1] * len(birds),
    }
    for name, values in columns.items():
        write(cub / name, "".join(f"{image} {value}\n" for image, value in enumerate(values, 1)))
    files = [cub / "images" / file for _, file in birds]
    for label, name in enumerate(class_names("cars")):
        files += [data / "cars-crops/train" / name.replace("/", "-") / f"{label:04}{n}.jpg" for n in range(2)]
    for seed, file in enumerate(files):
        write(file, encoded(noise(seed), "JPEG"))
    (data / "cars").symlink_to("cars-crops")
    return data


@pytest.fixture
def datasets(made_up_data):
    Path("data").symlink_to(made_up_data)


@pytest.mark.parametrize(
    "page", [page for page in ("README.md", "docs/tutorial.md", *GUIDES) if code_blocks(page, "yaml")]
)
def test_each_config_is_planned_as_it_is_written(page, datasets):
    configs = save_files(page)
    if page == TABLES:
        save_files(ADDON)
        Path("theirs.csv").write_text(code_blocks(page, "csv")[0])
    assert len(configs) == len(code_blocks(page, "yaml"))
    for config in configs:
        assert gcdbench.plan(config, "out").runs


@pytest.mark.slow
def test_an_add_on_of_at_most_20_lines_gives_three_paired_rows(cli):
    save_files(ADDON)
    assert len(Path("ours.py").read_text().splitlines()) <= 20
    narrower = ["method.hidden_width=32", "method.output_width=64"]
    follow(ADDON, cli, [*tiny_overrides(), *narrower, "training.epochs=1", "seeds=[0, 1]"])

    table = pd.read_csv("results/ours/leaderboard.csv", keep_default_na=False)
    plain, ours = (table[table["addons"] == addons].set_index("method") for addons in ("", "ours"))
    assert (len(table), sorted(ours.index)) == (6, ["cms", "selex", "simgcd"])
    assert [float(each) for each in ours["paired_seeds"]] == [2, 2, 2]
    differences = (ours["all"] - plain["all"])[ours.index]
    assert list(ours["delta"].astype(float)) == pytest.approx(list(differences), abs=0.02)
    assert Path("ours.tex").read_text().count("+ Ours") == 3
    assert choices("results/ours-tuned") == {(method, 2, "addons.ours.weight") for method in ours.index}


def test_the_ablation_has_the_runs_the_baseline_and_the_stand_in_that_its_guide_says():
    (config,) = save_files(ABLATION)
    assert len(gcdbench.make_specs(config)) == 24
    Path("digits.yaml").write_text("dataset: digits\n" + config.read_text().partition("\n")[2])
    assert len(gcdbench.plan("digits.yaml", "out").runs) == 24
    config.write_text(config.read_text() + "baseline: {ffn: consensus, ffn.K: 8, ffn.r: 0.5}")
    assert not [note for note in GridSpec.load(config).notes() if note.startswith("baseline")]


@pytest.mark.slow
def test_the_ablations_commands_give_paired_rows_on_cub(cli, datasets):
    save_files(ABLATION)
    quicker = ["method.hidden_width=32", "training.views=2", "training.batch_size=24", "training.epochs=1"]
    follow(ABLATION, cli, [*TINY, *QUICK_FFN, *quicker])
    table = pd.read_csv("results/ablation/leaderboard.csv")
    assert (set(table["dataset"]), len(table), table["delta"].count()) == ({"cub"}, 8, 7)
    assert r"\checkmark" in Path("ablation.tex").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("page", ["README.md", "docs/own-images.md"])
def test_a_pages_commands_run_at_a_tiny_size(page, cli, datasets):
    save_files("README.md")
    for seed in range(24):
        write(f"photos/{['cat', 'owl', 'unlabelled'][seed % 3]}/{seed}.png", encoded(noise(seed)))
    write("new-photos/a.png", encoded(noise(99)))
    for name, *arguments in commands(page):
        smaller = smaller_grid(*arguments) if name == "grid" else TINY
        # `reproduce` needs the papers' backbones and a download of CIFAR-100, so it is only expanded.
        if arguments[:1] not in (["reproduce"], ["cifar100"]):
            call(cli, name, *arguments, smaller=smaller)


def smaller_grid(config, *options):
    """Shrinks a config without changing its dataset or its axes. It sets only what some run has."""
    sizes = {
        "dataset.images_per_class": 6,
        "method.hidden_width": 32,
        "ffn.primitives.epochs": 1,
        "ffn.fit.steps": 1,
        "evaluator.restarts": 1,
    }
    plugins, overrides = (
        [value for option, value in pairwise(options) if option == wanted] for wanted in ("--plugin", "--set")
    )
    specs = gcdbench.make_specs(config, overrides=overrides, plugins=plugins)
    settings = {name for spec in specs for name in flatten(spec.model_dump())}
    return [
        *TINY,
        "training.epochs=1",
        *(f"{name}={size}" for name, size in sizes.items() if name in settings),
    ]


@pytest.mark.slow
def test_a_continual_method_is_checked_and_paired_with_the_baselines(cli):
    save_files(page := "docs/guides/continual.md")
    shorter = ["dataset.images_per_class=30", "training.epochs=1", "continual.epochs=1", "seeds=[0, 1]"]
    follow(page, cli, [*TINY, *shorter])
    table = pd.read_csv("results/keeper/leaderboard.csv").set_index("method")
    assert table["forgetting_delta"].count() == table["stage_3_new"].count() - 2 == 2
    assert table["stage_0_all"]["keeper"] == table["stage_0_all"]["happy"]
    assert Path("results/keeper/figures/stages.png").exists()
