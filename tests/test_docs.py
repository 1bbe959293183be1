"""The examples in the docs run, on small data."""

import importlib.util
import json
import re
import subprocess

import boto3
import pytest

from pytest_s3throughput import load_results
from pytest_s3throughput.settings import OPTIONS

from .support.minio import ACCESS_KEY, SECRET_KEY
from .support.recipes import PAGES, RECIPES, ROOT, blocks, example
from .support.rig import image_bytes, read_all, write_files

SPECIAL = (
    *(recipe.word for recipe in RECIPES),
    "import tensorflow",
    "s3_faults",
    "def test_tokens",
    "def test_speech",
    "def test_video",
)
SMALL = ("--s3-samples=32", "--s3-workers=1", "--throughput-rounds=1", "--throughput-json=r.json")


@pytest.mark.slow
def test_examples(run, pytester, tmp_path):
    source = write_files(tmp_path, {f"a/{n}.jpg": image_bytes(n, (900, 900)) for n in range(32)})
    for number, block in enumerate(blocks("python")):
        if not any(word in block for word in SPECIAL):
            name = "conftest" if block.startswith("# conftest.py") else f"test_example_{number}"
            pytester.makepyfile(**{name: block})
    outcome = run(None, "--s3-backend=moto", f"--s3-source={source}", *SMALL)
    is_torch_old = "6 skipped: distributed checkpoints need torch" in outcome.stdout.str()
    allowed = {"passed", "warnings", "skipped"} if is_torch_old else {"passed", "warnings"}
    assert outcome.parseoutcomes().keys() <= allowed
    assert outcome.parseoutcomes()["passed"] >= 14


@pytest.mark.slow
def test_the_tokens_example(run):
    run(example("def test_tokens"), "--s3-backend=moto", *SMALL).assert_outcomes(passed=1)


@pytest.mark.slow
def test_the_faults_example(run, pytester):
    run(example("s3_faults"), "--s3-latency=none", *SMALL, "--s3-samples=256")
    results = load_results(pytester.path / "r.json")
    assert results and all(r.samples == 256 and r.faults["slow_down"] for r in results)


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("tensorflow"), reason="needs TensorFlow")
def test_the_tf_data_recipe(run):
    run(example("import tensorflow"), "--s3-samples=256").assert_outcomes(passed=1)


def test_the_workflow(program):
    subprocess.run([program("actionlint"), ROOT / "docs/github-workflow.yml"], check=True)


def assume_the_documented_role(minio, monkeypatch, without=None):
    (text,) = [block for block in blocks("json") if "s3:ListBucket" in block]
    policy = json.loads(text.replace("my-bucket", minio.bucket))
    policy["Statement"] = [rule for rule in policy["Statement"] if rule["Action"] != without]
    sts = boto3.client(
        "sts",
        endpoint_url=minio.url,
        aws_access_key_id=ACCESS_KEY,
        aws_secret_access_key=SECRET_KEY,
    )
    role = sts.assume_role(
        RoleArn="arn:aws:iam::111122223333:role/any",
        RoleSessionName="test",
        Policy=json.dumps(policy),
    )["Credentials"]
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", role["AccessKeyId"])
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", role["SecretAccessKey"])
    monkeypatch.setenv("AWS_SESSION_TOKEN", role["SessionToken"])


def test_the_iam_policy_is_enough(rig, minio, monkeypatch):
    assume_the_documented_role(minio, monkeypatch)
    dataset = rig.on(minio).dataset(samples=10, sample_size=10**6, shard_size=10**7)
    assert len(read_all(dataset)) == 10
    with pytest.raises(Exception, match="AccessDenied"):
        boto3.client("s3").put_object(Bucket=minio.bucket, Key="elsewhere", Body=b"")


@pytest.mark.slow
@pytest.mark.parametrize("client", ["fsspec", "boto3", "s3torchconnector"])
def test_distributed_checkpoints_need_only_their_prefix(rig, minio, monkeypatch, dcp, client):
    assume_the_documented_role(minio, monkeypatch, without="s3:GetBucketLocation")
    state = rig.on(minio).checkpoint(client=client).state("1MB")
    assert rig.meter().checkpoint(state, method="dcp", rounds=1).bytes_stored > 10**6


@pytest.mark.slow
def test_under_the_iam_policy_s3fs_makes_a_folder_and_no_bucket(rig, minio, monkeypatch):
    """This is the first thing that a team's own FsspecWriter does."""
    import s3fs

    assume_the_documented_role(minio, monkeypatch)
    place = rig.on(minio).checkpoint()
    files = s3fs.S3FileSystem(skip_instance_cache=True)
    files.makedirs(place.uri + "step-1", exist_ok=True)
    files.pipe(place.uri + "step-1/model.pt", b"weights")
    assert files.cat(place.uri + "step-1/model.pt") == b"weights"


def test_the_reference_lists_every_option_and_links_lead_somewhere():
    reference = (ROOT / "docs/reference.md").read_text()
    assert [flag for flag in OPTIONS if f"| `{flag}` |" not in reference] == []
    for page in PAGES:
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            path = page.parent / target if target else page
            assert path.exists(), (page.name, target)
            if anchor:
                headings = re.findall(r"^#+ (.*)", path.read_text(), re.M)
                slugs = [
                    re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings
                ]
                assert anchor in slugs, (page.name, anchor)
