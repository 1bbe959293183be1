"""Errors whose message names the cause. The plugin shows them without a traceback."""


class ThroughputError(Exception):
    """The base of every error that this package raises on purpose.

    Example:
        with pytest.raises(ThroughputError, match="duplicated"):
            meter.run(loader, key="id")
    """


class SettingError(ThroughputError, ValueError):
    """A marker, option or argument is wrong."""


class MissingPartError(ThroughputError):
    """An optional package, program or device is not on this machine."""


class MissingClientError(MissingPartError):
    """A client cannot run on this machine."""


class StoreError(ThroughputError):
    """A bucket, mount or object could not be reached."""


class DataError(ThroughputError):
    """Stored data is damaged, or cannot be read as samples."""


class AuditError(ThroughputError):
    """Samples were duplicated or lost, so the speed means nothing."""


class CheckpointError(ThroughputError):
    """A save or a load failed, or what came back is not what was saved."""


class PipelineError(ThroughputError):
    """The pipeline stalled, or lost a worker or a rank."""


class WorkerError(PipelineError, RuntimeError):
    """A worker failed. This replaces torch's RuntimeError, and is caught like it."""
