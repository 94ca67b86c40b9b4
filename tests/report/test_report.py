"""`gcdbench report`, and the paper's analyses."""

import itertools
import math
import os
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from bs4 import BeautifulSoup

import gcdbench
from gcdbench.components.ffn.base import Context
from gcdbench.components.spectrum import spectrum_measures
from gcdbench.discovery.predictor import Predictor
from gcdbench.report.figures import drawing
from gcdbench.report.findings import findings
from gcdbench.report.plots import Plots
from gcdbench.report.probe import Sample, probe
from gcdbench.report.sweeps import Sweeps
from gcdbench.results.leaderboard import Leaderboard
from gcdbench.results.runs import Runs
from made_up import CUB, NASTY, addon, store, store_seeds
from support import PATCHES, ROOT, WIDTH, code_blocks, stored, tiny_config, tiny_encoder

BROWSER = shutil.which("chromium") or shutil.which("google-chrome")


def page_of(out):
    return BeautifulSoup((out / "report.html").read_text(), "html.parser")


@pytest.mark.slow
@pytest.mark.filterwarnings("error:.*layout")  # matplotlib only warns when it ignores a figure's layout
def test_a_grids_report_has_every_figure_its_failure_and_each_rows_spec(out, cli):
    grid = [
        {"ffn": ["standard"]},
        {"ffn.r": [0.25, 0.5], "ffn.eta": [0, 1]},
        {"training.lr": [1e30], "seeds": 0},
    ]
    gcdbench.run(tiny_config(ffn="consensus", ffn__K=3, training__eval_every=1, seeds=[0, 1], grid=grid), out)
    status, said = cli("report", out, "--figures", "pdf")
    assert (status, "Warning" in said) == (0, False)
    names = "differences axis-ffn axis-r axis-eta r-by-eta curves entropy"
    names += " classes confusion scheduler activations eigenvalues masks tsne attention"
    assert {path.name for path in (out / "figures").iterdir()} == {f"{name}.pdf" for name in names.split()}
    assert (out / "figures" / "masks.pdf").read_bytes().startswith(b"%PDF")
    page = page_of(out)
    assert len(page.select("img")) == 15
    assert all(
        each.get("src", each.get("href")).startswith(("data:", "#")) for each in page.select("[src], [href]")
    )
    assert "not finite" in page.select_one("#failures ~ ul").get_text()
    assert len(page.select("#board ~ div td.name")) == len(page.select("details pre")) == 6
    assert len(page.select("#classes tbody tr")) == 10
    assert "missing-seeds (1 row)" in page.select_one("#findings ~ .warning").get_text()


@pytest.mark.slow
def test_without_its_weights_or_images_a_run_is_reported_but_not_analysed(fake_cub, out, cli):
    config = tiny_config(dataset="cub", dataset__root=fake_cub, dataset__known_classes=2)
    (record,) = gcdbench.run(config, out).records
    for removed, reason in ((fake_cub.parent, "birds"), (out / "trainings", "but not its weights")):
        shutil.rmtree(removed)
        status, said = cli("report", out)
        assert (status, reason in said, reason in page_of(out).select_one("#omitted").get_text()) == (
            0,
            True,
            True,
        )
    assert cli("report", out, "--run", record.hash[:6])[0] == 2
    for arguments, message in (
        (["--run", "xyz"], "0 finished runs match"),
        (["--figures", "gif"], "png or pdf"),
    ):
        status, said = cli("report", out, *arguments)
        assert (status, message in said) == (2, True)


def test_the_plots_show_the_leaderboards_numbers(out):
    store_seeds(out, [50, 52])
    for r, eta, score in ((0.25, 0, 41), (0.5, 0, 42), (0.5, 1, 43)):
        store_seeds(out, [score, score + 4], ffn="consensus", ffn__r=r, ffn__eta=eta)
    plots = Plots(Leaderboard(Runs.read([out])))
    (heat,) = Sweeps(plots).heat_maps()
    axes = {plot.name: plot.figure.axes[0] for plot in Sweeps(plots).axes()}
    np.testing.assert_array_equal(heat.figure.axes[0].images[0].get_array().filled(0), [[43, 0], [44, 45]])
    series, *_, baseline = axes["axis-r"].lines
    assert (list(series.get_ydata()), list(baseline.get_ydata())) == ([43, 44], [51, 51])
    (forest,) = plots.differences()
    assert not forest.figure.axes[0].texts
    interval, point = forest.figure.axes[0].lines[:2]
    assert (list(interval.get_xdata()), list(point.get_xdata())) == ([-18.71, 6.71], [-6])


def test_a_point_says_what_validation_chose_where_the_rows_chose_differently():
    plots = Plots(Leaderboard(Runs.read([ROOT / "tests/stored/format-2-selected"])))
    figures = {plot.name: plot.figure for plot in (*Sweeps(plots).axes(), *plots.differences())}
    marks = {round(text.xy[0]): text.get_text() for text in figures["axis-K"].axes[0].texts}
    assert marks == {4: "0.01", 8: "0.05", 12: "0.01"}
    assert "backbone lr scale / ffn lr scale" in figures["differences"].get_suptitle()


def figures_with_named_rows(out):
    plots = Plots(Leaderboard(Runs.read([out])))
    figures = {plot.name: plot.figure for plot in (*Sweeps(plots).axes(), *plots.differences())}
    return figures["differences"], figures["axis-ffn"]


def test_long_row_names_are_whole_and_do_not_overlap(out):
    store_seeds(out, [50, 52])
    for number, variant in enumerate(["consensus", "consensus-no-contextual"] * 2, 2):
        settings = {"K": number} | dict.fromkeys(["r", "eta", "beside_width", "unit_lr_scale"], number / 16)
        store_seeds(out, [40, 43], ffn=variant, **{f"ffn__{key}": value for key, value in settings.items()})
    with drawing():
        for figure in figures_with_named_rows(out):
            figure.draw_without_rendering()
            names = figure.axes[0].get_yticklabels()
            assert max(len(name.get_text().splitlines()) for name in names) > 3
            assert not any("..." in name.get_text() for name in names)
            boxes = [name.get_window_extent() for name in names]
            assert not any(upper.overlaps(lower) for upper, lower in itertools.pairwise(boxes))


def test_an_ablations_rows_are_named_by_the_setting_that_each_moves(out):
    store_seeds(out, [50, 52])
    for moved in ({}, {"ffn__K": 2}, {"ffn__r": 0.25}, {"ffn__eta": 2}):
        store_seeds(out, [40, 43], ffn="consensus", ffn__init="slice", **{"ffn__K": 3} | moved)
    differences, _ = figures_with_named_rows(out)
    names = {" ".join(name.get_text().split()) for name in differences.axes[0].get_yticklabels()}
    assert names == {f"SimGCD + ConGCD{moved}" for moved in ("", " (K=2)", " (r=0.25)", " (η=2.0)")}
    assert differences.get_suptitle().endswith(": K=3")
    store_seeds(out, [40, 43], ffn="consensus", ffn__init="slice")  # whose K is the default, and not 3
    assert "K=3" not in figures_with_named_rows(out)[0].get_suptitle()


def test_series_share_a_tick_for_the_same_settings(out):
    for method, ks in (("simgcd", (2, 3)), ("gcd", (2,))):
        store_seeds(out, [50], method=method, evaluator="kmeans")
        for k in ks:
            store_seeds(out, [40], method=method, evaluator="kmeans", ffn="moe", ffn__init="slice", ffn__K=k)
    figures = {plot.name: plot.figure for plot in Sweeps(Plots(Leaderboard(Runs.read([out])))).axes()}
    ticks = [label.get_text() for label in figures["axis-ffn"].axes[0].get_yticklabels()]
    assert ticks == ["MoE (K=2)", "MoE (K=3)", "Standard"]


def test_the_method_figure_has_each_row_once_and_a_legend_of_the_datasets_alone(out):
    warned = {"warnings": {"no-gradient": "..."}}
    for shift, dataset in enumerate(["cub", "cars"]):
        data = {"dataset": dataset, "dataset__root": dataset, "split": dataset}
        store(out, 50 + shift, method="legogcd", method__entropy_weight=1 + shift, **data)
        store(out, 60 + shift, method="selex", training__epochs=5, fields=warned if shift else {}, **data)
    store(out, 70, method="selex", training__epochs=5, addons=["lora"], **data)
    figures = {plot.name: plot.figure for plot in Sweeps(Plots(Leaderboard(Runs.read([out])))).axes()}
    ax = figures["axis-method"].axes[0]
    ticks = [label.get_text().replace("\n", " ") for label in ax.get_yticklabels()]
    assert [tick.partition(" (")[0] for tick in ticks] == ["LegoGCD", "SelEx", "SelEx"]
    assert sorted(x for each in ax.containers for x in each[0].get_xdata()) == [50, 51, 60, 61, 70]
    assert ax.get_legend_handles_labels()[1] == ["Stanford Cars", "CUB"]
    assert [text.xy[0] for text in ax.texts] == [61]


def test_the_add_on_figure_has_an_add_on_at_each_rate_of_its_adapters(out):
    store(out, 50)
    for score, rate in ((60, 0.1), (70, 1.0)):
        store(out, score, addons=["lora"], training__adapter_lr_scale=rate)
    figures = {plot.name: plot.figure for plot in Sweeps(Plots(Leaderboard(Runs.read([out])))).axes()}
    ((points, *_),) = figures["axis-addons"].axes[0].containers
    assert (sorted(points.get_xdata()), len(set(points.get_ydata()))) == ([50, 60, 70], 3)


def test_series_that_exceed_a_figure_go_on_in_the_next_and_are_named_by_what_differs(out):
    for epochs, lr in itertools.product(range(1, 11), (0.1, 0.2)):
        store(out, epochs + lr, training__epochs=epochs, training__lr=lr)
    plots = [plot for plot in Sweeps(Plots(Leaderboard(Runs.read([out])))).axes() if ".lr" in plot.name]
    assert [plot.name for plot in plots] == ["axis-training.lr", "axis-training.lr-2"]
    legends = [name for plot in plots for name in plot.figure.axes[0].get_legend_handles_labels()[1]]
    assert sorted(legends) == sorted(f"epochs={epochs}" for epochs in range(1, 11))


def test_the_run_in_detail_is_the_users_idea_beside_its_baseline(out, monkeypatch):
    records = [
        store(out, 70),
        store(out, 60, ffn="consensus"),
        store(out, 50, edit=addon("ours"), fields={"code": {"addon ours": "1"}}),
    ]
    for record in records:
        (weights := out / "trainings" / record.training).mkdir(parents=True)
        (weights / "weights.safetensors").touch()
    shown = {}
    monkeypatch.setattr("gcdbench.report.analyses.analyse", lambda runs: shown.update(runs) or ())
    assert "addon ours" in gcdbench.write_report(out).advice
    shown.clear()
    Path("ours.py").write_text(code_blocks("docs/guides/addon.md", "python")[0])
    assert gcdbench.write_report(out, plugins=["ours.py"]).advice == ""
    assert {name: path.name for name, path in shown.items()} == {
        "SimGCD + Ours": records[2].hash,
        "SimGCD": records[0].hash,
    }


def test_the_class_count_is_a_curve_on_which_given_stands_at_the_true_count(out):
    for score, count in ((30, 40), (50, "given"), (40, 8)):
        store(out, score, num_classes=count)
    (plot,) = Sweeps(Plots(Leaderboard(Runs.read([out])))).axes()
    assert plot.figure.axes[0].lines[0].get_xydata().tolist() == [[8, 40], [10, 50], [40, 30]]
    assert plot.figure.get_figwidth() == 3.25


def test_the_findings_name_the_best_ranked_row_and_only_significant_differences(out):
    store_seeds(out, [50, 51, 52])
    store_seeds(out, [55, 56.1, 57.2], ffn="moe", ffn__init="slice")
    store_seeds(
        out, [90, 50, 70], ffn="consensus", ffn__init="slice", fields={"warnings": {"collapsed": "..."}}
    )
    assert list(findings(Leaderboard(Runs.read([out])))) == [
        "The highest ranked mean All is 56.1 ± 1.1, by simgcd moe.",
        "1 of 2 tested rows is significantly above its baseline: simgcd moe, +5.1 [+4.8, +5.3] from simgcd "
        "standard.",
        "No row is significantly below its baseline.",
    ]


@pytest.fixture
def nasty_report(out):
    for name, score in zip(NASTY, (9, 100, 30, 20), strict=True):
        store_seeds(out, [score, score - 1], edit={"method.name": name})
    store(out, 50, edit=CUB)
    gcdbench.write_report(out, analyses=False, published=True)
    return out


def test_names_stay_text_in_the_report(nasty_report):
    page = page_of(nasty_report)
    assert set(NASTY) <= {cell.get_text() for cell in page.select("td")}
    assert len(page.select("script")) == 1


@pytest.mark.slow
@pytest.mark.skipif(not BROWSER, reason="there is no Chromium")
def test_a_browser_sorts_the_table_without_an_error_or_a_request(nasty_report):
    clicks = """<script>
      const heading = [...document.querySelectorAll("th")].find(each => each.textContent === "All");
      heading.click(); heading.click();
      document.title = [...document.querySelector("tbody:last-child").querySelectorAll("tr:not(.protocol)")]
        .map(row => row.cells[heading.cellIndex].dataset.number)
        + " " + performance.getEntriesByType("resource").length;
    </script>"""
    Path("page.html").write_text((nasty_report / "report.html").read_text() + clicks)
    private = [
        "--user-data-dir=profile",
        "--host-resolver-rules=MAP * ~NOTFOUND",
        "--disable-background-networking",
    ]
    command = [
        BROWSER,
        "--headless",
        *["--no-sandbox"] * (os.geteuid() == 0),
        *private,
        "--enable-logging=stderr",
        "--dump-dom",
        Path("page.html").resolve().as_uri(),
    ]
    result = subprocess.run(command, capture_output=True, text=True, check=True, timeout=120)
    assert re.search("<title>(.*)</title>", result.stdout)[1] == "8.5,19.5,29.5,99.5 0"
    assert "CONSOLE" not in result.stderr


def test_entropy_and_rank_on_known_spectra_and_in_the_leaderboard(out):
    assert spectrum_measures(torch.ones(5, 8)) == pytest.approx({"entropy": 0, "log_rank": 0}, abs=1e-4)
    assert spectrum_measures(torch.eye(8)[:4] * torch.arange(1, 9)) == pytest.approx(
        {"entropy": math.log(4), "log_rank": math.log(4)}
    )
    outcome = gcdbench.run(tiny_config(), out)
    features = stored(out, outcome.records[0], "outputs")["features"].numpy()
    values = np.linalg.svd(
        features / np.linalg.norm(features, axis=1, keepdims=True), compute_uv=False
    ) ** 2 / len(features)
    expected = [-(values * np.log(values)).sum(), np.log(np.searchsorted(values.cumsum(), 0.99) + 1)]
    assert outcome.leaderboard[["entropy", "log_rank"]].iloc[0].tolist() == pytest.approx(
        expected, abs=0.0051
    )


def test_what_the_units_receive_is_the_top_and_the_bottom_of_each_channel():
    ffn = tiny_encoder(ffn="consensus-no-scheduler", ffn__r=0.25, ffn__init="slice").tail.blocks[-1].ffn
    z = torch.randn(2, 1 + PATCHES, WIDTH)
    received, patches = ffn.received(z[:, :1], Context(1, z[:, 1:])), z[:, 1:]
    ranks = patches.argsort(dim=1, descending=True).argsort(dim=1) + 1
    torch.testing.assert_close(
        received,
        {"dominant": (patches * (ranks <= 4)).norm(dim=-1), "weak": (patches * (ranks >= 4)).norm(dim=-1)},
    )


@pytest.mark.parametrize(
    "changes", [{"ffn__init": "slice"}, {"ffn__rank": "within-token", "addons": ["lora"]}]
)
def test_a_probes_maps_leave_out_the_class_token_and_the_registers(changes, out):
    config = tiny_config(backbone="tiny-reg", ffn="consensus", ffn__K=3, training__epochs=1, **changes)
    (record,) = gcdbench.run(config, out).records
    predictor = Predictor(out / "runs" / record.hash)
    found = probe(predictor, Sample.of(predictor))
    assert (found.attention.shape, found.masks.shape) == ((6, 4, 4), (6, 4, 4, 3))
    assert {name: maps.shape for name, maps in found.received.items()} == dict.fromkeys(
        ["dominant", "weak"], (6, 4, 4)
    )
    np.testing.assert_allclose(found.masks.sum(axis=-1), 1, rtol=1e-5)
    assert (found.attention.sum(axis=(1, 2)) < 1).all()
