"""One contract for every client on every backend, and what is particular to mounts and caches."""

import contextlib
import os
import re
import subprocess

import psutil
import pytest

from pytest_s3throughput.backends.location import Location
from pytest_s3throughput.clients import BUILT_IN
from pytest_s3throughput.clients.base import LocalPaths
from pytest_s3throughput.clients.cache import DiskCache
from pytest_s3throughput.clients.mountpoint import MountClient
from pytest_s3throughput.results.errors import MissingPartError, StoreError

from ..support.rig import contents, read_all, write_files
from ..support.waiting import wait_until

AWKWARD = ["a b.bin", "c+d.bin", "100%25.bin", "e#f.bin", "naïve/日本語.bin", "g&h=i.bin"]
FILES = {name: name.encode() * 50 for name in AWKWARD} | {"large.bin": os.urandom(9 * 2**20)}
CLIENTS = [
    (name, kind)
    for name in BUILT_IN
    for kind in (("stand_in", "real") if name.startswith("mount") else [None])
]


def mounts():
    return {mount.mountpoint for mount in psutil.disk_partitions(all=True)}


@contextlib.contextmanager
def mounted(program, dataset, folder, prefix=""):
    folder.mkdir()
    command = [program, dataset.bucket, folder, "--foreground", "--read-only", f"--prefix={prefix}"]
    command += ["--metadata-ttl=indefinite", "--region=us-east-1", "--force-path-style"]
    with subprocess.Popen([*command, f"--endpoint-url={dataset.endpoint_url}"]) as daemon:
        try:
            wait_until(lambda: str(folder) in mounts())
            yield
        finally:
            daemon.terminate()


@pytest.mark.parametrize("backend", ["moto", "simulated", "minio"])
@pytest.mark.parametrize(("name", "kind"), [*CLIENTS, ("boto3+cache", None)])
def test_contract(rig, request, tmp_path, name, kind, backend):
    program = kind and request.getfixturevalue(f"{kind}_mount_s3")
    if backend == "minio":
        rig.on(request.getfixturevalue("minio"))
    dataset = rig.dataset(
        source=write_files(tmp_path / "source", FILES), measured=backend != "moto"
    )
    with contextlib.ExitStack() as stack:
        if name == "mount":  # the plugin offers it for real stores only, so it is made by hand
            stack.enter_context(mounted(program, dataset, tmp_path / "mount"))
            client = MountClient(rig.access.staged.location)
            client.paths = LocalPaths(mount=str(tmp_path / "mount"))
        else:
            client = rig.access.client(name, {}, None)
        client.start()
        stack.callback(client.stop)
        client.announce((dataset.prefix + file, len(data)) for file, data in FILES.items())
        client.connect(2)
        stack.callback(client.close)
        for file, data in FILES.items():
            key = dataset.prefix + file
            assert client.read(key, 0, len(data)) == data
            assert client.read(key, 3, 17) == data[3:17]
            assert client.read(key, 20, len(data)) == data[20:]
            assert b"".join(client.stream(key, len(data))) == data
        with pytest.raises(Exception) as raised:
            client.read(dataset.prefix + "absent.bin", 0, 1)
        assert re.search("(?i)not exist|not ?found|no ?such", f"{raised.typename} {raised.value}")


@pytest.mark.parametrize(("name", "kind"), [case for case in CLIENTS if case[0] != "mount"])
def test_every_client_feeds_workers_the_same_samples(rig, request, name, kind):
    if kind:
        request.getfixturevalue(f"{kind}_mount_s3")
    expected = read_all(rig.dataset())
    dataset = rig.dataset(client=name, workers=2, shard_size=40_000)
    assert read_all(dataset) == read_all(dataset, streaming=True, concurrency=3) == expected


@pytest.mark.parametrize("shard_size", [None, 40_000])
@pytest.mark.parametrize(
    ("name", "each"),
    [
        *((name, ["GET"]) for name in ("s3torchconnector", "s3torchconnector-stock", "fsspec")),
        ("fsspec-stock", ["HEAD", "GET"]),
    ],
)
def test_the_requests_for_each_object(rig, name, each, shard_size):
    dataset = rig.dataset(client=name, shard_size=shard_size)
    result = rig.meter().run(dataset.loader(8, decode=False))
    assert result.requests == dict.fromkeys(each, len(dataset.keys))


def test_a_mount_is_listed_first_so_that_an_object_costs_one_request(rig, mount_s3):
    result = rig.meter().run(rig.dataset(client="mountpoint").loader(8, decode=False))
    assert result.requests == {"GET": 48}


def test_ranges_in_a_row_share_an_open_file(tmp_path):
    def open_files():
        return sum(file.path.startswith(str(tmp_path)) for file in psutil.Process().open_files())

    client = MountClient(Location("bucket"))
    client.paths = LocalPaths(mount=str(write_files(tmp_path, dict.fromkeys("abc", b"0123456789"))))
    client.start()
    client.connect(2)
    assert [client.read("a", n, n + 2) for n in (0, 2, 6)] == [b"01", b"23", b"67"]
    assert open_files() == 1
    assert [client.read(name, 0, 1) for name in "abc"] == [b"0"] * 3 and open_files() == 2
    client.close()
    assert not open_files()


@pytest.mark.parametrize("name", ["mountpoint", "mountpoint-cache"])
def test_the_real_mountpoint_is_named_with_its_version(rig, minio, real_mount_s3, name):
    result = rig.meter(epochs=2).run(rig.on(minio).dataset(client=name, workers=2).loader(4))
    assert (result.samples, result.settings["client"]) == (96, name)
    assert result.settings["client_options"]["version"].startswith("mount-s3 1.")


def daemons_now():
    return [it for it in psutil.Process().children(True) if it.name() in ("rclone", "mount-s3")]


def test_mountpoints_life_cycle(rig, mount_s3, tmp_path):
    before = mounts()
    daemons = set()
    rig.configure(cache_dir=str(tmp_path / "caches"), cache_size=50 * 2**20)
    loader = rig.dataset(client="mountpoint-cache").loader(4)

    def step(batch):
        daemons.update(daemons_now())

    result = rig.meter(epochs=2, rounds=2).run(loader, step)
    assert len(daemons) == len(result.rounds) == 2
    assert [(e.cache, e.requests.get("GET", 0)) for e in result.epochs] == [
        ("cold", 48),
        ("warm", 0),
    ]
    assert result.settings["client_options"]["max_cache_size"] == 50
    is_stand_in = str(mount_s3).startswith(str(tmp_path))
    assert (result.settings["client"] == "stand-in (fuse.rclone)") == is_stand_in
    assert any("is not Mountpoint" in warning for warning in result.warnings) == is_stand_in
    rig.access.close()
    assert mounts() == before and not os.listdir(tmp_path / "caches")
    assert not any(daemon.is_running() for daemon in daemons)


def test_a_mount_daemons_death_is_reported_with_its_log(rig, mount_s3):
    before = mounts()

    def kill_daemon(batch):
        for process in daemons_now():
            process.kill()

    with pytest.raises(StoreError, match=r"(?s)mount-s3 has died.*mount.*exit status -9"):
        rig.meter().run(rig.dataset(client="mountpoint").loader(4), kill_daemon)
    with pytest.raises(StoreError, match="unexpected argument '--max-thread'"):
        list(rig.last.loader(client_options={"max_thread": 3}))
    rig.access.close()
    assert mounts() == before


def test_without_mountpoint_the_reason_says_how_to_install_it(rig, monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(MissingPartError, match=r"INSTALL\.md"):
        rig.dataset(client="mountpoint")


@pytest.mark.parametrize("prefix", ["", "s3throughput/"])
def test_an_existing_mount(rig, minio, mount_s3, tmp_path, prefix):
    dataset = rig.on(minio, mount=str(tmp_path / "mount")).dataset(client="mount")
    with mounted(mount_s3, dataset, tmp_path / "mount", prefix):
        assert read_all(dataset) == read_all(dataset, client="boto3")
        result = rig.meter().run(dataset.loader(4))
    assert result.settings["client_options"]["filesystem"] in ("fuse.rclone", "fuse")
    assert (result.cache, result.requests) == ("unknown", None)


@pytest.mark.parametrize("shard_size", [None, 40_000])
def test_with_a_cache_requests_stop_after_the_first_epoch_of_each_round(rig, shard_size):
    dataset = rig.dataset(client="obstore+cache", workers=2, shard_size=shard_size)
    result = rig.meter(epochs=3, rounds=2).run(dataset.loader(4))
    assert [epoch.cache for epoch in result.epochs] == ["cold", "warm", "warm"]
    assert [epoch.requests for epoch in result.epochs] == [{"GET": len(dataset.keys)}, {}, {}]
    assert [measured.requests for measured in result.rounds] == [{"GET": len(dataset.keys)}] * 2


def test_a_small_cache_stays_within_its_bound(rig, tmp_path):
    dataset = rig.configure(cache_dir=str(tmp_path / "caches")).dataset(
        client="obstore+cache", workers=3
    )
    loader = dataset.loader(4, 4, decode=False, cache_size="50KB")
    sizes = []
    for _ in range(3):
        assert contents(loader) == read_all(dataset, client="obstore", num_workers=0)
        sizes.append(sum(path.stat().st_size for path in tmp_path.glob("caches/*/blocks/*")))
    assert all(40_000 < size <= 50_000 for size in sizes)


def test_the_least_recently_used_block_goes_first(tmp_path):
    with contextlib.closing(DiskCache(tmp_path, 30)) as cache:
        for name in "abc":
            cache.put(name, name.encode() * 10)
        cache.get("a")
        cache.put("d", b"d" * 10)
        cache.put("huge", b"h" * 31)
        assert [name for name in (*"abcd", "huge") if cache.get(name)] == ["a", "c", "d"]
