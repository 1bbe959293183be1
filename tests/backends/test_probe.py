"""Probing a store, and the simulator that is fitted to it."""

import contextlib
import json
import random
import statistics
from pathlib import Path

import pytest

from pytest_s3throughput.backends import probe
from pytest_s3throughput.cli import main
from pytest_s3throughput.results.errors import SettingError
from pytest_s3throughput.simulator.conditions import FaultModel, Faults, dumps, parse_profile

from ..support import stores
from ..support.minio import ACCESS_KEY, SECRET_KEY

SAMPLE = Path(__file__).parents[2] / "fixtures/profile-v1.json"


def written(path, text):
    path.write_text(text)
    return parse_profile(path)


def test_the_simulator_draws_from_the_measured_distribution(tmp_path):
    chance = random.Random(0)
    times = [chance.choice([0.01] * 9 + [0.2]) + chance.random() / 1000 for _ in range(2000)]
    profile = written(tmp_path / "p.json", dumps("p", probe.quantiles_of(times), 5e7, None))
    drawn = [profile.first_byte(chance.random()) for _ in range(20_000)]
    for figure in (statistics.fmean, statistics.median, max):
        assert figure(drawn) == pytest.approx(figure(times), rel=0.05)


@pytest.mark.parametrize(("seconds", "is_limit"), [(1, False), (4, True)])
def test_only_connections_that_hold_each_other_up_show_the_links_limit(seconds, is_limit):
    transfers = [probe.Transfer(0, 0.5, 0.5 + seconds, 100)] * 8
    assert probe.speed_of_many(transfers, 100) == (800 / seconds, is_limit)


def test_bytes_that_come_with_the_first_are_not_paced(tmp_path):
    burst = probe.burst_of([probe.Transfer(0, 1, 1.6, 100)], 100)
    model = FaultModel(written(tmp_path / "p.json", dumps("p", [0], 100, None, burst)), Faults(), 0)
    times = [model.arrival(100, 0, 0, sent) for sent in (0, 30, 100)]
    assert times == pytest.approx([0.6, 0.9, 1])


def test_baselines_match_on_the_name_and_the_figures(rig, tmp_path):
    def store(latency, file):
        (tmp_path / file).write_text(dumps("prod eu", [latency], None, None))
        dataset = rig.configure(str(tmp_path / file)).dataset(samples=4)
        return rig.meter().run(dataset.loader()).workload["store"]

    assert store(0.001, "a") == store(0.001, "b") != store(0.002, "a")
    assert store(0.001, "a").startswith("probed prod-eu ")


def test_the_sample_of_version_1():
    profile = parse_profile(SAMPLE)
    stored = json.loads(SAMPLE.read_text())
    assert [*profile.quantiles] == stored["first_byte_seconds"]
    assert profile.connection_bandwidth == stored["connection_bytes_per_second"]
    assert profile.burst == stored["burst_bytes"] and profile.name.startswith("probed 20ms ")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2}, "upgrade"),
        ({"format": "other"}, "no profile"),
        ({"name": "<b>"}, "its name"),
        *(({"first_byte_seconds": it}, "never fall") for it in ([], [2, 1], [-1], ["1"], 1)),
        *(({"total_bytes_per_second": it}, "above 0") for it in (0, "fast", float("nan"), True)),
    ],
)
def test_a_bad_profile_is_named(tmp_path, change, message):
    with pytest.raises(SettingError, match=f"p.json.*{message}"):
        written(tmp_path / "p.json", json.dumps(json.loads(SAMPLE.read_text()) | change))


def test_a_missing_profile_is_named():
    with pytest.raises(SettingError, match=r"cannot read absent\.json"):
        parse_profile("absent.json")


@pytest.mark.slow
def test_it_only_reads_keeps_to_its_bounds_and_stores_no_key(minio, tmp_path, capsys):
    minio.put({f"private/patient-{n}": bytes(200_000) for n in range(4)} | {"private/empty": b""})
    methods = []
    sizes = []

    def count(request):
        methods.append(request.command)
        if len(methods) == 100:
            return stores.refusal(503, "SlowDown")
        sizes.append(len((reply := request.forward())[2]) * ("patient" in request.path))
        return reply

    with contextlib.closing(stores.Front(minio.url, count)) as front:
        options = [f"--s3-endpoint-url={front.url}", "--s3-max-transfer=5MB"]
        options += ["-o", str(output := tmp_path / "prod.json")]
        assert main(["probe", f"s3://{minio.bucket}/private", *options]) == 0
        assert set(methods) == {"GET", "HEAD"} and len(methods) <= probe.MOST_REQUESTS
        assert 4e6 < sum(sizes) <= 5e6
        assert main(["probe", f"s3://{minio.bucket}/absent", *options]) == 1
        text = output.read_text()
        assert len(parse_profile(output).quantiles) == 101
        output.write_text("mine")
        assert main(["probe", f"s3://{minio.bucket}/private", *options]) == 2
    assert output.read_text() == "mine"
    assert not [
        it for it in (minio.bucket, "private", "patient", ACCESS_KEY, SECRET_KEY) if it in text
    ]
    said = "".join(capsys.readouterr())
    for words in ("at most 5 MB in about 1,000", "under 1 MB", "1 of its requests", "no object"):
        assert words in said


@pytest.mark.slow
def test_an_ini_file_names_a_profile_beside_itself(pytester, run, monkeypatch):
    (pytester.path / "prod.json").write_text(SAMPLE.read_text())
    pytester.makeini("[pytest]\ns3_latency = prod.json")
    monkeypatch.chdir(pytester.mkdir("below"))
    Path("test_it.py").write_text("""
import pytest
@pytest.mark.throughput
@pytest.mark.s3_dataset(samples=2, sample_size="2KB")
def test_it(s3_dataset, throughput_meter):
    result = throughput_meter.run([s3_dataset.keys], cache="warm")
    assert result.workload["store"].startswith("probed 20ms ")
""")
    run().assert_outcomes(passed=1)
