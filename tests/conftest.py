import gc
import signal
import sys

import numpy as np
import pytest
import torch
from hypothesis import settings
from PIL import Image

import support  # noqa: F401 (registers the tiny backbones)
from gcdbench.cli.main import main
from gcdbench.core import registry
from gcdbench.engine.views import resident

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")
torch.set_num_threads(1)


def pytest_collection_finish():
    """Scanning torch's and timm's objects would take a third of a second at each garbage collection."""
    import timm  # noqa: F401

    gc.collect()
    gc.freeze()
    gc.set_threshold(20_000)


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch, request):
    """A fresh cache and folder, a seeded torch, and the CPU unless a test is marked for CUDA."""
    monkeypatch.setenv("GCDBENCH_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("GCDBENCH_IGNORE_EDITS", raising=False)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.chdir(tmp_path)
    if not request.node.get_closest_marker("cuda"):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    elif not torch.cuda.is_available():
        pytest.skip("there is no GPU")
    torch.manual_seed(0)
    resident.release()


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture(autouse=True)
def register():
    """Undoes whatever a test registers or loads as a plugin."""
    registry.plugins()  # looks for installed plugins once, and not in every test
    with registry.isolated():
        yield registry.register


@pytest.fixture
def cli(monkeypatch, capsys):
    """Call the command in this process, giving its exit status and all that it printed."""

    def call(*arguments):
        monkeypatch.setattr(sys, "argv", ["gcdbench", *map(str, arguments)])
        handler = signal.getsignal(signal.SIGTERM)
        with pytest.raises(SystemExit) as stop:
            main()
        signal.signal(signal.SIGTERM, handler)
        printed = capsys.readouterr()
        return stop.value.code, printed.out + printed.err

    return call


@pytest.fixture
def fake_cub(tmp_path):
    """CUB's layout with four classes of noise: six training images and one test image each."""
    folder = tmp_path / "birds" / "CUB_200_2011"
    random = np.random.default_rng(0)
    lists = {"images.txt": [], "image_class_labels.txt": [], "train_test_split.txt": []}
    for image in range(28):
        bird, position = divmod(image, 7)
        name = f"{bird + 1:03d}.Bird/{9 - position}.jpg"
        (folder / "images" / name).parent.mkdir(parents=True, exist_ok=True)
        pixels = random.integers(256, size=(20, 30, 3), dtype=np.uint8)
        Image.fromarray(pixels).convert("L" if image == 1 else "RGB").save(folder / "images" / name)
        for lines, value in zip(lists.values(), (name, bird + 1, int(position > 0)), strict=True):
            lines.append(f"{image + 1} {value}\n")
    for name, lines in lists.items():
        (folder / name).write_text("".join(lines))
    return folder
