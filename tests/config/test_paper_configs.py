from collections import defaultdict

import pytest

from gcdbench.config.grid import GridSpec
from support import VARIANTS

FINE, COARSE = {"cub", "aircraft", "cars"}, {"cifar10", "cifar100", "imagenet100"}
ABLATED = {"cub", "aircraft", "cifar10", "imagenet100"}
FOUR, PAIR = {"simgcd", "legogcd", "sptnet", "selex"}, {"standard", "consensus"}
FOLLOWS_FROM_THE_FFN = dict.fromkeys(["ffn", "given", "titles", "remarks"], True)
FOLLOWS_FROM_THE_FFN |= {"method": {"parent": {"training": {"ffn_lr_scale"}}}}  # `standard` has no use for it


def trained(name):
    return [spec for spec in GridSpec.load(name).runs() if spec.trains]


@pytest.mark.parametrize(
    ("name", "datasets", "methods", "ffns", "runs"),
    [
        ("paper-table1", FINE, FOUR, PAIR, 3 * 5 * 2 * 3),
        ("paper-table2", COARSE, FOUR, PAIR, 3 * 4 * 2 * 3),
        ("paper-table3", {"cifar100", "imagenet100", "cub", "cars"}, {"cms"}, PAIR, 4 * 2 * 3),
        ("paper-table4", ABLATED, {"selex"}, set(VARIANTS), 4 * 6 * 3),
        ("paper-table4-stated", ABLATED, {"selex"}, set(VARIANTS), 4 * 6 * 3),
        ("paper-figure7", {"cub"}, {"selex"}, PAIR, 10 * 3),
    ],
)
def test_a_config_has_the_papers_rows_and_each_differs_from_its_baseline_in_the_ffn_alone(
    name, datasets, methods, ffns, runs
):
    specs, by_the_rest = trained(name), defaultdict(set)
    assert (len(specs), {spec.dataset.name for spec in specs}) == (runs, datasets)
    assert {spec.method.name for spec in specs} == methods
    for spec in specs:
        by_the_rest[spec.model_dump_json(exclude=FOLLOWS_FROM_THE_FFN)].add(spec.ffn.name)
        assert getattr(spec.ffn, "blocks", 2) == 2
    assert all(found == ffns for found in by_the_rest.values())


def test_table_4_comes_with_the_corrected_recipe_and_with_the_stated_settings():
    corrected, stated = (
        {(spec.dataset.name, spec.method.smoothing, spec.backbone.trained_blocks) for spec in trained(name)}
        for name in ("paper-table4", "paper-table4-stated")
    )
    assert corrected == {
        ("cub", 0.75, 2),
        ("aircraft", 0.75, 3),
        ("cifar10", 0.5, 2),
        ("imagenet100", 0.5, 2),
    }
    assert stated == {("cub", 0.5, 2), ("aircraft", 0.5, 2), ("cifar10", 0.1, 2), ("imagenet100", 0.1, 2)}


def test_table_3_estimates_on_cmss_own_embedding():
    assert {
        (spec.num_classes, spec.estimator.name, spec.estimator.embedding) for spec in trained("paper-table3")
    } == {("estimate", "cms", "projections")}


@pytest.mark.parametrize(
    "name",
    [
        *(f"paper-{part}" for part in ("table1", "table2", "table3", "table4", "table4-stated", "figure7")),
        *(f"cub-{axis}" for axis in ("k", "r", "eta", "components")),
    ],
)
def test_the_papers_tables_and_the_sweeps_follow_its_equations(name):
    assert {spec.ffn.init for spec in trained(name) if spec.ffn.name != "standard"} == {"slice"}
