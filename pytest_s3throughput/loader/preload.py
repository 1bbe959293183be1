"""The fork server imports this module once, so that no worker spends seconds on imports.

Nothing here may start a thread or open a connection: workers are forked from this state.
"""

import contextlib
import gc
import importlib

from ..backends import aws
from ..clients import BUILT_IN, client_class
from ..profiler import inspector  # noqa: F401
from . import loader  # noqa: F401

for _name in BUILT_IN:
    client_class(_name, {})
with contextlib.suppress(ImportError):
    # multiprocessing runs the main script again in each worker, and that is usually pytest.
    importlib.import_module("pytest")
importlib.import_module("numpy.random")

_loader = aws.model_loader()
for _model in ("service-2", "endpoint-rule-set-1"):
    _loader.load_service_model("s3", _model, api_version=None)
for _data in ("endpoints", "partitions", "sdk-default-configuration", "_retry"):
    _loader.load_data_with_path(_data)

gc.freeze()  # Each worker's first collection would otherwise copy every page.
