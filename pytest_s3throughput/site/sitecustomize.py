"""Runs first in each Python that a simulated run, `s3throughput run` or a base revision starts.

This folder is put on PYTHONPATH, or this file is linked into a scratch folder that is. The files
beside the link then say what to install. This file must do no harm in any Python 3, with or without
the plugin installed.
"""

import os
import sys

_PACKAGE = "pytest_s3throughput"


def _load_package() -> None:
    """Load the copy that this file belongs to, which another environment's Python cannot find."""
    from importlib.util import module_from_spec, spec_from_file_location

    folder = os.path.dirname(os.path.dirname(os.path.realpath(__file__)))
    spec = spec_from_file_location(_PACKAGE, os.path.join(folder, "__init__.py"))
    if _PACKAGE not in sys.modules and spec and spec.loader:
        sys.modules[_PACKAGE] = module_from_spec(spec)
        spec.loader.exec_module(sys.modules[_PACKAGE])


def _install_hooks(folder: str) -> None:
    _load_package()
    if os.path.exists(os.path.join(folder, "redirect")):
        from pytest_s3throughput.against import base_imports

        base_imports.install(folder)
    if "S3THROUGHPUT_GUARD" in os.environ:
        from pytest_s3throughput.hooks import guard

        guard.inherit()
    if os.path.exists(os.path.join(folder, "orders")):
        from pytest_s3throughput.script import hooks

        hooks.install(folder)


def _run_hidden_sitecustomize(entries: "list[str]") -> None:
    from importlib.machinery import PathFinder
    from importlib.util import module_from_spec

    spec = PathFinder.find_spec("sitecustomize", entries)
    if spec and spec.loader:
        sys.modules["sitecustomize"] = module_from_spec(spec)
        spec.loader.exec_module(sys.modules["sitecustomize"])


def _main(folder: str) -> None:
    later_entries = sys.path[sys.path.index(folder) + 1 :]
    sys.path.remove(folder)
    try:
        if sys.version_info >= (3, 10):  # noqa: UP036 - a script may start any Python
            _install_hooks(folder)
    finally:
        _run_hidden_sitecustomize(later_entries)


if __name__ == "sitecustomize":
    _main(os.path.dirname(__file__))
