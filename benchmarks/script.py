"""What `s3throughput run` costs a script whose loader fills two cores. The target is 2%."""

from __future__ import annotations

import functools
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from .rig import interleave, ratio, show

ROUNDS = 15
SCRIPT = """
import io, time, numpy, torch
from PIL import Image

Image.effect_noise((400, 400), 30).convert("RGB").save(stored := io.BytesIO(), "JPEG")

class Photos(torch.utils.data.Dataset):
    def __len__(self):
        return 3200

    def __getitem__(self, number):
        return numpy.array(Image.open(io.BytesIO(stored.getvalue())).resize((32, 32)), "f")

torch.set_num_threads(1)
model = torch.nn.Linear(3072, 8)
optimizer = torch.optim.SGD(model.parameters(), 1e-9)
began = time.perf_counter()
loader = torch.utils.data.DataLoader(Photos(), 32, shuffle=True, num_workers=2)
for epoch in range(3):
    for batch in loader:
        model(batch.flatten(1)).sum().backward()
        optimizer.step()
print(time.perf_counter() - began)
"""


def seconds(command: list[str], folder: str) -> tuple[float, float]:
    """Of the training, and around it."""
    began = time.perf_counter()
    training = float(subprocess.run(command, cwd=folder, capture_output=True, check=True).stdout)
    return training, time.perf_counter() - began - training


if __name__ == "__main__":
    alone = [sys.executable, "train.py"]
    commands = {
        "alone": alone,
        "run": [sys.executable, "-m", "pytest_s3throughput.cli", "run", *alone],
    }
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "train.py").write_text(SCRIPT)
        runs = {name: functools.partial(seconds, it, folder) for name, it in commands.items()}
        found = {name: list(zip(*it, strict=True)) for name, it in interleave(runs, ROUNDS).items()}
    rows = [["", "training, s", "around it, s"]]
    rows += [[name, *(f"{statistics.median(t):.2f}" for t in it)] for name, it in found.items()]
    show(rows)
    print("training with run, over alone:", ratio(found["run"][0], found["alone"][0], 3))
