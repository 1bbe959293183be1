"""The options that pytest and the command share: their names and their help."""

from __future__ import annotations

BASE_VARIABLE = "S3THROUGHPUT_BASE"
"""Set for the process of a base revision: the descriptor of its connection to the candidate."""
MAX_SIMULATOR_PROCESSES = 64
SWITCHES = (
    "--s3-unsigned",
    "--s3-requester-pays",
    "--throughput-strict",
    "--throughput-headroom",
    "--throughput-profile",
)
OPTIONS = {
    "--s3-bucket": "run throughput tests against this real bucket",
    "--s3-prefix": "the prefix under which the plugin may write (default: s3throughput)",
    "--s3-region": "the bucket's region (default: discovered)",
    "--s3-endpoint-url": "the endpoint of an S3-compatible store",
    "--s3-profile": "the AWS profile to use",
    "--s3-unsigned": "read an s3:// source without credentials",
    "--s3-requester-pays": "agree to pay for the requests to a Requester Pays bucket",
    "--s3-backend": "s3, simulated or moto (default: s3 with a bucket, else simulated)",
    "--s3-source": "read this s3:// prefix or folder instead of synthetic images",
    "--s3-samples": "the number of samples in each dataset",
    "--s3-clients": "the clients to run, such as s3torchconnector,fsspec",
    "--s3-workers": "the worker counts to run, such as 0,4,16",
    "--s3-shard-sizes": "the shard sizes to run, such as none,64MB",
    "--s3-latency": "the simulator's latency: standard, express, none, 40ms, or a file from probe",
    "--s3-bandwidth": "the simulator's total bandwidth, such as 100MB/s",
    "--s3-simulator-processes": "the simulator's processes (default: one for every 4 cores)",
    "--s3-mount": "the folder on which the bucket is mounted, for the mount client",
    "--s3-data-dir": "where local datasets are kept (default: ~/.cache/pytest-s3throughput)",
    "--s3-cache-dir": "where disk caches are made (default: the temporary folder)",
    "--s3-cache-size": "the bound on each disk cache",
    "--s3-max-transfer": "the most that a run reads from S3, or one upload writes (default: 20GB)",
    "--s3-prices": "dollars for 1,000 requests, such as GET=0.0004,PUT=0.005",
    "--throughput-rounds": "run exactly this many rounds",
    "--throughput-max-rounds": "the most rounds that the regression gate may spend (default: 20)",
    "--throughput-max-regression": "fail a test that is slower than its baseline by more than this",
    "--throughput-against": "measure this git revision beside the working tree, and gate on it",
    "--throughput-base-python": "the interpreter for that revision (default: this one)",
    "--throughput-budget": "the most time that comparisons may take in all, such as 5min",
    "--throughput-environment": "a name on which baselines match, in place of the hardware",
    "--throughput-headroom": "also measure the loader alone, or with no latency and more workers",
    "--throughput-profile": "profile every loader, and not only to explain a failure",
    "--throughput-strict": "fail on missing parts, missing baselines and inconclusive comparisons",
    "--throughput-scale": "the size of the shipped study: quick, laptop or full",
    "--throughput-json": "write the results to this file",
    "--throughput-html": "write a self-contained report to this file",
    "--throughput-markdown": "write a summary for CI to this file",
    "--throughput-speedscope": "write the profiles to this file, which speedscope opens",
}


def ini_name(flag: str) -> str:
    return flag[2:].replace("-", "_")


def variable_name(flag: str) -> str | None:
    """Prefixed, since a stray S3_BUCKET is no consent to write to that bucket."""
    return f"PYTEST_{ini_name(flag).upper()}" if flag.startswith("--s3-") else None
