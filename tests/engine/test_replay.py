"""Replayed and compiled steps against eager ones. On a CPU, a recording stands in for a CUDA graph."""

from functools import cache, partial

import pytest
import torch
from functorch.compile import nop
from torch._dynamo.backends.common import aot_autograd

import gcdbench
from gcdbench.api.watcher import Watcher
from gcdbench.checks.recording import Recordings
from gcdbench.components import compiling
from gcdbench.components.ffn.units import Gate
from gcdbench.engine import replay
from gcdbench.engine.stage import unwatched
from gcdbench.engine.train import loop
from gcdbench.engine.train.loop import Trainer
from gcdbench.extend import SimGCD, Term
from support import METHODS, VARIANTS, assert_identical, stored, tiny_config, tiny_trainer

CASES = [
    *({"method": name} for name in METHODS if name != "sptnet"),
    *({"ffn": name} for name in VARIANTS[1:3]),
    {"addons": ["eagc", "lora"], "addons__eagc__reference_epochs": 1},
    {"training__optimizer": "adamw", "training__lr": 1e-3, "training__warmup_epochs": 1},
    {"training__views": "live", "ffn": "consensus", "training__precision": "bf16"},
    {"training__clip_grad_norm": 0.1},
]
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


def named(changes):
    return "-".join(map(str, changes.values()))


def turn_replay_on(monkeypatch, graphs=Recordings):
    monkeypatch.setenv(replay.SWITCH, "1")
    if not torch.cuda.is_available():
        for module in ("train.loop", "stages.upstream"):
            monkeypatch.setattr(f"gcdbench.engine.{module}.graphs_if_on", graphs)


def trained(folder, monkeypatch, watcher=None, **changes):
    monkeypatch.setenv("GCDBENCH_CACHE", f"{folder}/cache")
    outcome = gcdbench.run(tiny_config(**{"training__epochs": 3} | changes), folder, _watcher=watcher)
    assert not outcome.failures
    (record,) = outcome.records
    return stored(folder, record, "weights"), record.history, record.warnings


@pytest.fixture
def python_steps(monkeypatch):
    steps, step = [], Trainer.step
    monkeypatch.setattr(Trainer, "step", lambda self, batch: steps.append(batch.step) or step(self, batch))
    return steps


class Notes(Watcher):
    def __init__(self):
        self.notes = []

    def happened(self, event):
        self.notes += [event.note] * bool(event.note)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("changes", CASES, ids=named)
def test_replayed_steps_equal_eager_ones(changes, device, tmp_path, monkeypatch, python_steps):
    changes = changes | ({"ffn__primitives__batch_size": 24} if changes.get("ffn") == "consensus" else {})
    weights, *rest = trained(tmp_path / "eager", monkeypatch, **changes)
    turn_replay_on(monkeypatch)
    python_steps.clear()
    replayed, *its_rest = trained(tmp_path / "replayed", monkeypatch, watcher := Notes(), **changes)
    assert (python_steps[-4:], watcher.notes) == (
        [1, 2, 0, 0] if len(python_steps) == 5 else [0, 1, 2, 0],
        [],
    )
    if device == "cpu":
        assert_identical(replayed, weights)
        assert its_rest == rest
    else:
        torch.testing.assert_close(replayed, weights, atol=0.02, rtol=0.02)


def test_replay_is_off_by_default_and_for_what_does_not_allow_it(register, out, monkeypatch):
    register("method", "heir")(type("Heir", (SimGCD,), {}))
    with monkeypatch.context() as patch:
        patch.setattr(replay.hardware, "gpus", lambda: 1)
        assert replay.graphs_if_on() is None
    turn_replay_on(monkeypatch)
    assert tiny_trainer(out).replay
    for changes in ({"method": "heir"}, {"addons": ["bia"]}, {"method": "sptnet"}):
        assert tiny_trainer(out, **changes).replay is None


def test_a_failed_capture_falls_back_and_says_so_once(tmp_path, monkeypatch):
    class Failing(Recordings):
        def capture(self, step):
            raise RuntimeError("operation not permitted when stream is capturing")

    expected = trained(tmp_path / "eager", monkeypatch)[0]
    turn_replay_on(monkeypatch, Failing)
    assert_identical(trained(tmp_path / "failed", monkeypatch, watcher := Notes())[0], expected)
    assert ["not permitted" in note for note in watcher.notes] == [True]


def rebinds(self, logits, batch):
    self.mean = self.mean.lerp(logits.detach().mean(), 0.5)
    return (logits.mean() - self.mean).square()


def changes_in_place(self, logits, batch):
    return (logits.mean() - self.mean.lerp_(logits.detach().mean(), 0.5)).square()


@pytest.mark.parametrize(
    ("term", "advice"),
    [
        (changes_in_place, ""),
        (rebinds, "in place"),
        (lambda self, logits, batch: batch.step * logits.mean(), "batch.step"),
        (lambda self, logits, batch: logits[batch.labels >= 0].sum() / 100, "reads a value back"),
        (lambda self, logits, batch: (logits * torch.rand_like(logits)).mean(), "random numbers"),
    ],
    ids=["sound", "rebinds a buffer", "counts steps", "waits", "draws"],
)
def test_check_holds_a_plugin_that_allows_replay_to_its_eager_result(term, advice, register, monkeypatch):
    from gcdbench.checks import running

    @register("method", "mine")
    class Mine(SimGCD):
        allows_replay = True

        def __init__(self, params, setup):
            super().__init__(params, setup)
            self.register_buffer("mean", torch.zeros(()))

        def loss(self, encoded, batch):
            own = term(self, self.prototypes(encoded.features), batch)
            return super().loss(encoded, batch) | {"own": Term(1, own)}

    only = [check for check in running._CONTRACTS["method"] if check.name == "replay"]
    monkeypatch.setitem(running._CONTRACTS, "method", only)
    (result,) = gcdbench.check("mine")
    assert result.state == ("failed" if advice else "passed")
    assert advice in result.message


def compiled_trainer(out, **changes):
    trainer = tiny_trainer(out, training__views="live", **changes)
    trainer.compile()
    return trainer


def first_step(trainer):
    trainer.before_epoch(0)
    loss = trainer.step(next(trainer.batches(0)))["loss"]
    return loss, {name: weight.grad for name, weight in trainer.model.trained_weights().items()}


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
def test_compiled_blocks_equal_eager_ones_and_are_one_graph_each(device, out, monkeypatch):
    graphs, counts = [], []
    # A CPU would take minutes to build kernels.
    build = torch._dynamo.lookup_backend("aot_eager" if device == "cpu" else "inductor")

    def backend(graph, inputs):
        graphs.append(graph)
        return build(graph, inputs)

    options = {"dynamic": False, "fullgraph": True, "backend": backend}
    monkeypatch.setattr(compiling, "_compile", cache(partial(torch.compile, **options)))
    for changes in ({}, {"ffn__r": 0.25, "training__lr": 0.01}):
        changes |= {"ffn": "consensus", "ffn__init": "slice"}
        eager = first_step(tiny_trainer(out, training__views="live", **changes))
        trainer = compiled_trainer(out, **changes)
        torch.testing.assert_close(first_step(trainer), eager, atol=1e-4, rtol=1e-3)
        counts.append(len(graphs))
    # A frozen block, a whole trained one, and the last one's patches. The second run compiles nothing.
    assert (trainer.feed.compiling_failure(), compiling._compile.cache_info().currsize, counts[1]) == (
        "",
        3,
        counts[0],
    )


@pytest.mark.slow
@pytest.mark.parametrize("failing", ["fw_compiler", "bw_compiler"])
def test_a_missing_compiler_falls_back_and_says_so_once(failing, out, monkeypatch):
    def no_compiler(graph, inputs):
        raise FileNotFoundError("no C compiler was found")

    backend = aot_autograd(**{"fw_compiler": nop, "bw_compiler": nop, failing: no_compiler})
    monkeypatch.setattr(compiling, "_compile", lambda function: torch.compile(function, backend=backend))
    notes, eager, trainer = [], tiny_trainer(out, training__views="live"), compiled_trainer(out)
    trainer.train(None, lambda share, note="", metrics=None: notes.extend([note] * bool(note)))
    eager.train(None, unwatched)
    torch.testing.assert_close(trainer.model.state(), eager.model.state(), atol=1e-4, rtol=1e-4)
    assert ["no C compiler" in note for note in notes] == [True]


@pytest.mark.slow
def test_sptnets_prompts_get_the_same_gradient_through_compiled_blocks(out, monkeypatch):
    monkeypatch.setattr(compiling, "_compile", cache(partial(torch.compile, backend="aot_eager")))
    changes = {"method": "sptnet", "training__batch_size": 16}
    eager = first_step(tiny_trainer(out, **changes))
    torch.testing.assert_close(first_step(compiled_trainer(out, **changes)), eager, atol=1e-4, rtol=1e-3)
    assert eager[1]["method.prompt.0.values"].any()
    assert compiling._compile.cache_info().currsize == 2


@pytest.mark.slow
def test_a_compiled_float32_part_gets_float32_gradients(monkeypatch):
    monkeypatch.setattr(compiling, "_compile", partial(torch.compile, backend="aot_eager"))
    gate, z, gradients = Gate(16, 4, random_start=True), torch.randn(8, 16), []
    for call in (gate, partial(compiling.compiled, Gate.forward, gate)):
        with torch.autocast("cpu", torch.bfloat16):
            first_unit = call(z)[:, 0].sum()
        gradients += torch.autograd.grad(first_unit, gate.weight)
    torch.testing.assert_close(*gradients)


def test_a_plugin_gets_compiled_frozen_blocks_and_eager_trained_ones(register, out):
    register("method", "heir")(type("Heir", (SimGCD,), {}))
    for method, compiles in (("simgcd", True), ("heir", False)):
        trainer = compiled_trainer(out, method=method)
        assert (trainer.feed.compiles, trainer.model.encoder.tail.blocks[0].compiles) == (True, compiles)


@pytest.mark.parametrize(("epochs", "is_long"), [(3, False), (1000, True)])
def test_only_a_long_run_is_worth_compiling(epochs, is_long, out):
    trainer = tiny_trainer(out, training__epochs=epochs)
    assert (loop.is_long(80, trainer.settings), trainer.feed.compiles) == (is_long, False)
