"""A package's main is not run again in each worker, just as pytest's costs them nothing."""

import argparse
import warnings
from pathlib import Path

import torch

from ..rig import session_resources
from .parts import PARTS

parser = argparse.ArgumentParser(description="Our loader beside its peers.")
parser.add_argument("parts", nargs="*", help=f"of {', '.join(PARTS)}; default: all")
kinds = ["synthetic", "photographic"]
parser.add_argument("--images", nargs="+", choices=kinds, default=kinds)
parser.add_argument("--rounds", type=int, default=7)
parser.add_argument("--photos", type=Path, default=Path("/usr/share/doc/opencv-doc/examples/data"))
arguments = parser.parse_args()
torch.set_num_threads(1)  # as in a worker; SPDL decodes in this process
warnings.filterwarnings("ignore", "This DataLoader will create")
with session_resources() as resources:
    (resources.settings.data_dir / "datasets").mkdir(parents=True, exist_ok=True)
    for part in arguments.parts or PARTS:
        PARTS[part](resources, arguments)
