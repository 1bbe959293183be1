import json

import pytest

from pytest_s3throughput.study.claims import check_claims

from ..support.results import result

STUDY = ("--pyargs", "pytest_s3throughput.study", "-m", "throughput")


@pytest.mark.parametrize(
    ("scale", "case"),
    [
        ("quick", "[fsspec-stock-w2-32MB]"),
        ("laptop", "[mountpoint-w8-256MB]"),
        ("full", "[fsspec-w64-1GB]"),
    ],
)
@pytest.mark.slow
def test_scales(run, scale, case):
    outcome = run(None, *STUDY, f"--throughput-scale={scale}", "--collect-only", "-q")
    assert f"test_4_loader_alone{case}" in outcome.stdout.str()


@pytest.mark.slow
def test_the_study_runs_on_a_users_photographs(run, pytester, photos):
    folder = pytester.mkdir("photos")
    for path in photos[:12]:
        (folder / path.name).write_bytes(path.read_bytes())
    outcome = run(
        None,
        *STUDY,
        *(f"--s3-source={folder}", "--s3-clients=obstore", "--s3-workers=0", "--s3-latency=none"),
        *("--throughput-json=r.json", "--throughput-html=r.html"),
    )
    outcome.assert_outcomes(passed=14)
    outcome.stdout.fnmatch_lines(["*published findings*", "NOT TESTED HERE: 1. Few workers*"])
    assert len(json.loads((pytester.path / "r.json").read_text())["claims"]) == 11
    assert "test_5_ordered_or_ranged" in (pytester.path / "r.html").read_text()


@pytest.mark.slow
def test_a_shard_sweep_does_not_quietly_idle_workers(run):
    outcome = run(None, *STUDY, "-k", "test_4 and fsspec and 32MB", "--s3-samples=8")
    outcome.stdout.fnmatch_lines(["1 skipped: too few shards (1) to keep 2 workers busy"])


@pytest.mark.parametrize(
    ("utilization", "more", "verdict"),
    [
        (0.97, {}, "holds"),
        (0.7, {}, "does not hold"),
        (0.7, {"cpu_utilization": 0.97, "cores": 2}, "not tested here"),
        (0.7, {"cpu_taken_by_test": 0.2, "cpu_taken_by_others": 0.8}, "not tested here"),
        (0.97, {"steady": False}, "not tested here"),
        (0.97, {"backend": "moto"}, "not tested here"),
    ],
)
def test_claims_follow_the_figures(utilization, more, verdict):
    run = result(
        test="study/test_experiments.py::test_1_random_access[x]",
        gpu_utilization=utilization,
        settings={"client": "s3torchconnector-stock", "workers": 16},
        workload={"shard_size": None},
        **more,
    )
    verdicts = [claim["verdict"] for claim in check_claims([run])]
    assert verdicts.pop(1) == verdict and set(verdicts) == {"not tested here"}
    assert check_claims([result()]) == []


@pytest.mark.parametrize(
    ("rate", "cpu", "verdict", "words"),
    [
        (1300, 0.5, "holds", "1,300/s"),
        (1050, 0.5, "does not hold", "within the noise"),
        (1300, 0.95, "not tested here", "needs more cores"),
    ],
)
def test_a_lead_is_of_the_stock_client_beyond_the_noise_and_not_of_the_cpu(
    rate, cpu, verdict, words
):
    rates = {"s3torchconnector-stock": rate, "fsspec-stock": 1000, "s3torchconnector": 5000}
    runs = [
        result(
            test="test_experiments.py::test_4_loader_alone[x]",
            settings={"client": client, "workers": 8},
            rates=[own],
            cpu_utilization=cpu,
            cores=2,
        )
        for client, own in (rates | {"fsspec": 9000}).items()
    ]
    (claim,) = [claim for claim in check_claims(runs) if claim["claim"].endswith("leads")]
    published, tuned = claim["figures"].split("With our tuned clients")
    assert claim["verdict"] == verdict and words in published and "9,000/s" in tuned


def sweep(client, small, large):
    """Return the runs of two shard sizes. A rate in a list is only a lower bound."""
    return [
        result(
            test="test_experiments.py::test_4_loader_alone[x]",
            settings={"client": f"{client}-stock", "workers": 8},
            workload={"shard_size": size},
            rates=rate if isinstance(rate, list) else [rate],
            steady=not isinstance(rate, list),
        )
        for size, rate in ((4 * 10**6, small), (32 * 10**6, large))
    ]


@pytest.mark.parametrize(
    ("connector", "fsspec", "growth", "lead"),
    [
        ((500, 900), (500, 500), "holds", "holds"),
        ((500, [900]), (500, 500), "holds", "holds"),
        ((500, 900), (300, [1000]), "does not hold", "does not hold"),
        ((500, 900), ([300], [700]), "not tested here", "not tested here"),
        ((500, 900), (500, [500]), "not tested here", "not tested here"),
        (([500], 900), (900, 900), "not tested here", "not tested here"),
        ((500, 900), None, "not tested here", "not tested here"),
    ],
)
def test_a_lower_bound_is_never_left_out_of_a_claim(connector, fsspec, growth, lead):
    runs = sweep("s3torchconnector", *connector) + (sweep("fsspec", *fsspec) if fsspec else [])
    claims = [claim for claim in check_claims(runs) if claim["claim"].startswith("4.")]
    assert [claim["verdict"] for claim in claims[:2]] == [growth, lead]
    assert (">=" in claims[0]["figures"]) == any(not run.steady for run in runs)
