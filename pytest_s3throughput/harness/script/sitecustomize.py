"""Copied to a folder on PYTHONPATH, so that each Python that the command starts runs it first."""

import os
import sys
from importlib.machinery import PathFinder
from importlib.util import module_from_spec


def _join(folder: str) -> None:
    sys.path[:] = [entry for entry in sys.path if entry != folder]
    try:
        from pytest_s3throughput.harness.script import hooks

        hooks.install(folder)
    except Exception as error:
        with open(os.path.join(folder, "absent"), "a") as file:
            file.write(f"{sys.executable} cannot load pytest-s3throughput ({error})\n")
    finally:
        if (spec := PathFinder.find_spec("sitecustomize")) and spec.loader:  # the one that we hide
            module = sys.modules["sitecustomize"] = module_from_spec(spec)
            spec.loader.exec_module(module)


if __name__ == "sitecustomize":
    _join(os.path.dirname(__file__))
