"""Runs the recipes of the docs as they are written, on data that their own libraries wrote."""

import json
import os
import re
import shutil
import subprocess
import sys
import wave
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pytest_s3throughput import load_results

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
TUTORIAL = ROOT / "docs/tutorial.md"
ROWS = 2048
SHARD = 128
SIZE = 4096
LINK = 2_000_000
CEILING = LINK / SIZE
"""The samples that the link carries in a second."""
LOOPBACK_ONLY = ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "-"]
"""Ray, for one, listens on every address."""


def blocks(language):
    pattern = rf"```{language}\n(.*?)```"
    return [
        block
        for page in PAGES
        if page != TUTORIAL
        for block in re.findall(pattern, page.read_text(), re.S)
    ]


def example(word):
    (found,) = [block for block in blocks("python") if word in block]
    return found


def rows():
    noise = np.random.default_rng(0)
    return [{"id": number, "data": noise.bytes(SIZE)} for number in range(ROWS)]


def parquet(folder):
    import pyarrow.parquet

    table = pyarrow.Table.from_pylist(rows())
    for start in range(0, ROWS, SHARD):
        pyarrow.parquet.write_table(table.slice(start, SHARD), folder / f"{start:04d}.parquet")


def lance(folder):
    import lance
    import pyarrow

    lance.write_dataset(pyarrow.Table.from_pylist(rows()), folder, max_rows_per_file=SHARD)


def mds(folder):
    from streaming import MDSWriter

    columns = {"id": "int", "data": "bytes"}
    with MDSWriter(out=str(folder), columns=columns, size_limit=SHARD * SIZE) as writer:
        for row in rows():
            writer.write(row)


def litdata(folder):
    from litdata.streaming import Cache

    cache = Cache(str(folder), chunk_size=SHARD)
    for row in rows():
        cache[row["id"]] = row
    cache.done()
    cache.merge()


def objects(folder):
    for row in rows():
        (folder / f"{row['id']}.wav").write_bytes(row["data"])


def tokens(folder):
    (folder / "train.bin").write_bytes(b"".join(row["data"] for row in rows()) + bytes(10))


CLIP_SECONDS = [0.25 + number % 16 / 8 for number in range(96)]


def speech(folder):
    with open(folder / "train.jsonl", "w") as manifest:
        for number, seconds in enumerate([*CLIP_SECONDS, 1.0]):
            with wave.open(str(folder / f"{number}.wav"), "wb") as clip:
                clip.setparams((1, 2, 16_000, 0, "NONE", ""))
                clip.writeframes(bytes(2 * int(seconds * 16_000)))
            if number < len(CLIP_SECONDS):  # The last clip is in no manifest.
                row = {"audio_filepath": f"{number}.wav", "duration": seconds}
                print(json.dumps(row), file=manifest)


def video(folder):
    pattern = ["-f", "lavfi", "-i", "testsrc=duration=1:size=160x120:rate=24"]
    subprocess.run(["ffmpeg", "-v", "error", *pattern, folder / "0.mp4"], check=True)
    for number in range(1, 16):
        shutil.copy(folder / "0.mp4", folder / f"{number}.mp4")
    rows = [f"{number}.mp4,{number % 2}" for number in range(16)]
    (folder / "train.csv").write_text("\n".join(["path,label", *rows]))


class Recipe(NamedTuple):
    name: str
    module: str
    word: str
    """Found in its example alone."""
    write: Callable[[Path], None]


RECIPES = [
    Recipe("Hugging Face streaming", "datasets", "import datasets", parquet),
    Recipe("MosaicML Streaming", "streaming", "import streaming", mds),
    Recipe("LitData", "litdata", "import litdata", litdata),
    Recipe("Ray Data", "ray", "import ray", parquet),
    Recipe("Lance", "lance", "import lance", lance),
    Recipe("StatefulDataLoader", "torchdata", "def test_stateful", objects),
    Recipe("memory-mapped tokens", "numpy", "np.memmap", tokens),
]


def can_isolate():
    return subprocess.run([*LOOPBACK_ONLY, "true"], capture_output=True).returncode == 0


def ray_at(home):
    """Return the variables with which Ray, as it starts, tries no address but loopback.

    It would look for a route to a public name server, and without this file it would ask
    each cloud's metadata address where it runs, even with its usage statistics turned off.
    """
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    return {
        "HOME": str(home),
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_USAGE_STATS_ENABLED": "0",
    }


def measure(recipe, folder):
    """Without its floor on the rate, which a busy machine may miss."""
    (data := folder / "data").mkdir()
    source = re.sub(r"s3://my-data/(\w+/)?", f"{data}/", example(recipe.word))
    (folder / "test_it.py").write_text(re.sub(r"min_\w+_per_second=\w+(, )?", "", source))
    write = f"import sys, pathlib, {__name__} as m; m.{recipe.write.__name__}(pathlib.Path('data'))"
    options = ["--s3-latency=none", f"--s3-bandwidth={LINK}", "--throughput-json=r.json"]
    variables = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(folder), **ray_at(folder)}
    variables["PYTHONPATH"] = os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")])
    for arguments in (["-c", write], ["-m", "pytest", f"--s3-data-dir={folder}/kept", *options]):
        done = subprocess.run(
            [*LOOPBACK_ONLY, sys.executable, *arguments],
            cwd=folder,
            env=os.environ | variables,
            capture_output=True,
            text=True,
            timeout=300,
        )
        assert done.returncode == 0, done.stdout + done.stderr
    (result,) = load_results(folder / "r.json")
    return result
