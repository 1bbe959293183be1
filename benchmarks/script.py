"""What `s3throughput run` costs a script whose loader fills the cores. The target is 2%.

Both run at once, so that they meet the same noise, and their CPU time is compared. That overstates
the cost, since the sampler goes by the wall clock.
"""

from __future__ import annotations

import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from .rig import ratio

RUNS = {"3 epochs of 1,600 samples": (3, 1600, 8), "1 epoch of 24,000": (1, 24_000, 20)}
"""Epochs, samples and rounds."""
SCRIPT = """
import io, os, sys, numpy, torch
from PIL import Image

Image.effect_noise((400, 400), 30).convert("RGB").save(stored := io.BytesIO(), "JPEG")

class Photos(torch.utils.data.Dataset):
    def __len__(self):
        return int(sys.argv[2])

    def __getitem__(self, number):
        return numpy.array(Image.open(io.BytesIO(stored.getvalue())).resize((32, 32)), "f")

torch.set_num_threads(1)
model = torch.nn.Linear(3072, 8)
optimizer = torch.optim.SGD(model.parameters(), 1e-9)
print(flush=True)
sys.stdin.readline()
began = sum(os.times()[:4])
loader = torch.utils.data.DataLoader(Photos(), 32, shuffle=True, num_workers=2)
for epoch in range(int(sys.argv[1])):
    for batch in loader:
        model(batch.flatten(1)).sum().backward()
        optimizer.step()
print(sum(os.times()[:4]) - began)
"""


def cpu_seconds(commands: list[list[str]], folder: str) -> list[float]:
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    scripts = [subprocess.Popen(it, cwd=folder, bufsize=0, **pipes) for it in commands]
    for script in scripts:
        script.stdout.readline()
    for script in scripts:
        script.stdin.write(b"\n")
    return [float(script.communicate()[0]) for script in scripts]


if __name__ == "__main__":
    for name, (epochs, samples, rounds) in RUNS.items():
        plain = [sys.executable, "train.py", str(epochs), str(samples)]
        both = [plain, [sys.executable, "-m", "pytest_s3throughput.cli", "run", *plain]]
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "train.py").write_text(SCRIPT)
            turns = [(-1) ** number for number in range(rounds)]
            alone, run = zip(*(cpu_seconds(both[::n], folder)[::n] for n in turns), strict=True)
        print(f"{name}: {statistics.median(alone):.1f} s alone; with run {ratio(run, alone, 3)}")
