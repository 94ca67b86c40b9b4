"""`gcdbench data`, against a server on loopback."""

import hashlib
import io
import tarfile
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest

import gcdbench
import trees
from gcdbench.api.watcher import Watcher
from gcdbench.core import registry
from gcdbench.data import download
from gcdbench.data.datasets import cars
from gcdbench.data.datasets.benchmark import Archive
from support import needs_shared_data


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        if self.path not in server.files:
            return self.send_error(404)
        content, start = server.files[self.path], int(self.headers.get("Range", "bytes=0-")[6:].split("-")[0])
        server.starts.append(start)
        self.send_response(206 if start else 200)
        self.send_header("Content-Length", str(len(content) - start))
        self.send_header("Accept-Ranges", "bytes")
        if start:
            self.send_header("Content-Range", f"bytes {start}-{len(content) - 1}/{len(content)}")
        self.end_headers()
        try:
            self.wfile.write(content[start : server.breaks_at])
        except ConnectionError:
            return None  # the client drops its first answer when it resumes

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setattr(download, "_RETRIES", 0)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as running:
        running.files, running.starts, running.breaks_at = {}, [], None
        threading.Thread(target=running.serve_forever, args=(0.01,), daemon=True).start()
        yield running
        running.shutdown()


def offer(server, name, members):
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w:gz") as archive:
        for path, content in members.items():
            member = tarfile.TarInfo(path)
            if isinstance(content, Path):
                member.type, member.linkname, content = tarfile.SYMTYPE, str(content), b""
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    server.files[f"/{name}"] = file.getvalue()
    return Archive(
        f"http://127.0.0.1:{server.server_port}/{name}", (hashlib.md5(file.getvalue()).hexdigest(),)
    )


@pytest.fixture
def cifar(server, monkeypatch):
    def publish(**more):
        rows = np.random.default_rng(0).integers(256, size=(1000, 3074), dtype=np.uint8)
        rows[:, 1] = np.arange(1000) % 100
        members = {
            "cifar-100-binary/train.bin": rows.tobytes(),
            "cifar-100-binary/test.bin": rows[:7].tobytes(),
        }
        archive = offer(server, "cifar.tar.gz", members | more)
        monkeypatch.setattr(registry.get("dataset", "cifar100"), "archives", [archive])

    publish()
    return publish


def test_a_dataset_is_downloaded_once_and_its_split_shown(cli, cifar, server):
    status, printed = cli("data", "cifar100", "--root", "my data")
    assert status == 0
    for line in (
        "Downloading cifar.tar.gz (3.1 MB)",
        "80 of 100",
        "600 (400 known, 200 novel)",
        "Held out:      7",
    ):
        assert line in printed
    assert "cannot give the reference split: it has 1,000 training images, not 50,000" in printed
    assert (
        "900 (100 known, 800 novel)"
        in cli("data", "cifar100", "--root", "my data", "--set", "known_classes=20")[1]
    )
    assert server.starts == [0]
    assert sorted(path.name for path in Path("my data").iterdir()) == ["cifar-100-binary", "cifar.tar.gz"]


def test_a_broken_download_is_resumed_with_progress(cli, cifar, server):
    server.breaks_at = 2_000_000
    status, printed = cli("data", "cifar100", "--root", "d")
    assert status == 2
    assert "Call the command again to resume" in printed

    class Progress(Watcher):
        def advanced(self, work, done, total):
            shares.append(done / total)

    server.breaks_at, shares = None, []
    assert gcdbench.prepare_data("cifar100", "d", _watcher=Progress()).labelled == 400
    assert 1_000_000 < server.starts[-1] <= 2_000_000
    assert 0.3 < shares[0] < shares[-1] == 1


def test_a_wrong_checksum_unpacks_nothing(cli, cifar, server):
    server.files["/cifar.tar.gz"] += b"\0"
    status, printed = cli("data", "cifar100", "--root", "d")
    assert (status, [path.name for path in Path("d").iterdir()]) == (2, ["cifar.tar.gz"])
    assert "so it was not unpacked" in printed


@pytest.mark.parametrize("member", [{"../../escaped": b"x"}, {"link": Path("../.."), "link/escaped": b"x"}])
def test_an_archive_cannot_write_outside_its_folder(member, cli, cifar):
    cifar(**member)
    status, printed = cli("data", "cifar100", "--root", "d")
    assert (status, [path.name for path in Path("d").iterdir()]) == (2, ["cifar.tar.gz"])
    assert "safely" in printed
    assert not Path("escaped").exists()


def test_a_dead_link_says_where_else_to_look(cli, cifar, server):
    server.files.clear()
    status, printed = cli("data", "cifar100", "--root", "d")
    assert status == 2
    assert "HTTP 404" in printed
    assert "cifar.html" in printed
    assert "elsewhere" in printed
    assert "again" not in printed


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("cars --root d", ["Kaggle", "cars_train/00001.jpg"]),
        ("imagenet100 --root .", ["image-net.org", "train/<WordNet id>"]),
        ("cub --root d --no-download", ["caltech", "images.txt"]),
        ("cub", ["--root data/cub"]),
        ("cubs --root d", ["Did you mean 'cub'"]),
    ],
)
def test_without_a_download_it_says_where_to_get_the_data_and_the_tree(arguments, words, cli):
    status, printed = cli("data", *arguments.split())
    assert status == 2
    assert all(word in printed for word in words), printed
    assert not Path("d").exists()


@pytest.mark.slow
@needs_shared_data
def test_cars_images_get_the_devkit_and_work_without_test_labels(cli, server, monkeypatch):
    annotations = trees.cars("cars", "doubled") / "devkit/cars_train_annos.mat"
    archive = offer(server, "devkit.tgz", {"devkit/cars_train_annos.mat": annotations.read_bytes()})
    monkeypatch.setattr(cars, "_DEVKIT", archive)
    annotations.unlink()
    status, printed = cli("data", "cars", "--root", "cars")
    assert status == 0
    for line in ("2,000", "This is the reference split.", "The held-out split cannot be used."):
        assert line in printed
    # The images are links to one file, and a drawn split is refused if it has only copies to score.
    for number, image in enumerate(Path("cars").glob("cars_train/*/*.jpg")):
        content = image.read_bytes()
        image.unlink()
        image.write_bytes(content + b"%d" % number)
    assert not gcdbench.prepare_data("cars", "cars", overrides=["split_seed=1"]).is_reference
