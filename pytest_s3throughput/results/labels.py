"""The fixed vocabularies of a result."""

from enum import Enum


class Label(str, Enum):
    """A label compares, prints and serialises as its text, which is all that users see of it."""

    __str__ = str.__str__
    __repr__ = str.__repr__


class BackendKind(Label):
    S3 = "s3"
    SIMULATED = "simulated"
    MOTO = "moto"
    NONE = "none"


class Task(Label):
    """What a measurement is of."""

    READING = "reading"
    RESUME = "resume"
    CHECKPOINT = "checkpoint"


class CacheState(Label):
    COLD = "cold"
    WARM = "warm"
    MIXED = "mixed"
    UNKNOWN = "unknown"


class Bottleneck(Label):
    ACCELERATOR = "accelerator"
    STEP = "step"
    """A script's step, which ran on the CPU."""
    CPU = "cpu"
    IDLE_WORKERS = "idle-workers"
    BANDWIDTH = "bandwidth"
    LATENCY = "latency"
    CHECKPOINT = "checkpoint"
    STALL = "stall"
    STRAGGLER = "straggler"
    WAITING = "waiting"
    START_UP = "start-up"
    GARBAGE_COLLECTION = "garbage-collection"
    HAND_OVER = "hand-over"
    UNKNOWN = "unknown"


class Verdict(Label):
    REGRESSED = "regressed"
    UNCHANGED = "unchanged"
    IMPROVED = "improved"
    INCONCLUSIVE = "inconclusive"
    INCOMPARABLE = "incomparable"
    NEW = "new"


OPEN_VERDICTS = (Verdict.INCONCLUSIVE, Verdict.INCOMPARABLE, Verdict.NEW)
"""These leave the question open. `gate/outcome.py` says when they fail."""


class Outcome(Label):
    PASSED = "passed"
    FAILED = "failed"
    SKIPPED = "skipped"
    NOT_EVALUATED = "not evaluated"


class TimeKind(Label):
    COMPUTING = "computing"
    S3 = "waiting on S3"
    WAITING = "waiting"


class Entry(Label):
    """What a part of the wall clock went on. These are the keys of `Result.account`."""

    BUILDING = "building the loader"
    STARTING_WORKERS = "starting workers"
    FIRST_BATCH = "the first batch"
    STORE = "waiting for the store"
    COMPUTING = "computing"
    GARBAGE_COLLECTION = "garbage collection"
    HAND_OVER = "handing batches over"
    CORE = "waiting for a core"
    WAITING = "other waiting"
    """Sleeps, locks, disks, and servers other than the store."""
    SLOWEST = "waiting for the slowest worker or rank"
    STEP = "the step"
    UNEXPLAINED = "unexplained"


START_UP_ENTRIES = (Entry.BUILDING, Entry.STARTING_WORKERS, Entry.FIRST_BATCH)
KIND_OF_ENTRY = {
    Entry.COMPUTING: TimeKind.COMPUTING,
    Entry.STORE: TimeKind.S3,
    Entry.WAITING: TimeKind.WAITING,
}
"""The entries that the lines of a profile can explain."""


ALL = "all"
"""In `forbid=`, this stands for every finding."""


class Code(Label):
    """The code of a finding. Findings are shown in this order: wrong data, causes, symptoms."""

    FAILED_GET = "failed-get"
    SHARED_CONNECTION = "connection-shared-across-fork"
    SAME_SEED = "same-seed-in-workers"
    NOT_SHUFFLED = "not-shuffled"
    SAME_ORDER = "same-order-each-epoch"
    UNEVEN_RANKS = "uneven-ranks"
    CLIENT_PER_SAMPLE = "client-per-sample"
    HEAD_BEFORE_GET = "head-before-get"
    REPEATED_GET = "repeated-get"
    READ_AHEAD_WASTE = "read-ahead-waste"
    RESUME_REPLAYS = "resume-replays"
    SLOW_LISTING = "slow-listing"
    IDLE_WORKERS = "idle-workers"
    LARGE_DATASET = "large-dataset"
    RESTART_EACH_EPOCH = "restart-each-epoch"
    OVERSUBSCRIBED = "oversubscribed"
    COSTLY_HAND_OVER = "costly-hand-over"
    GARBAGE_COLLECTION = "garbage-collection"
    SLOW_SAMPLES = "slow-samples"
    STRAGGLER = "straggler"
    OVERSIZED_CHECKPOINT = "oversized-checkpoint"
    SLOWING_WITHIN_EPOCH = "slowing-within-epoch"
    MEMORY_LEAK = "memory-leak"
    SLOWING_EPOCHS = "slowing-epochs"
    STALL = "stall"
