"""A model of pipelines that read shards, in simulated time."""

import heapq
import itertools
import math
from dataclasses import dataclass, replace

from pytest_s3throughput.meter.read_ahead import Prefetch, Service
from pytest_s3throughput.meter.timeline import Timeline
from pytest_s3throughput.meter.window import find_window

BATCH = 10
HAND_OVER = 0.0005


@dataclass(frozen=True)
class Pipeline:
    """Times are in seconds, and sizes in batches."""

    workers: int = 0
    prefetch: int = 2
    shards: int = 1
    """For each worker."""
    size: int = 10
    latency: float = 0.03
    transfer: float = 0.05
    """For one batch's bytes, on a link that all workers share."""
    decode: float = 0.0
    step: float = 0.0
    ahead: float = 0
    """The shards that a thread fetches ahead of the one in use."""
    streams: bool = False
    """Whether a shard's batches can be used as they arrive."""
    start_up: float = 0.0
    first_step: float = 0.0
    is_map_style: bool = False
    is_wrapped: bool = False
    sees_store: bool = True
    hiccup: tuple[float, float] = (math.inf, 0.0)
    """When the whole machine stands still, and for how long."""

    def truth(self):
        """The lowest and the highest rate in a long run, in which workers may drift apart."""
        line, _ = Run(replace(self, shards=40)).finish()
        rows = [shards * self.size * max(self.workers, 1) for shards in (1, 9, 34)]
        rates = [
            (last - first) * BATCH / (line.arrived[last] - line.arrived[first])
            for first, last in itertools.pairwise(rows)
        ]
        return min(rates), rates[-1]

    def measure(self):
        line, served = Run(self).finish()
        prefetch = Prefetch(self.workers)
        if not self.is_wrapped:
            depth = self.workers * self.prefetch
            prefetch = Prefetch(self.workers, depth, bool(self.workers), self.is_map_style)
        return find_window(line, prefetch, served if self.sees_store else None)


class Run:
    """Processes are generators. They yield a time to sleep, or an event to wait for."""

    def __init__(self, pipeline):
        self.it = pipeline
        self.now = 0.0
        self.link_free = 0.0
        self.due = []
        self.order = itertools.count()
        self.happened = set()
        self.waiting = {}
        self.line = Timeline(0.0)
        self.totals = [(0.0, 0, 0)]
        self.lanes = max(pipeline.workers, 1)
        self.batches = self.lanes * pipeline.shards * pipeline.size
        self.unfinished = 0

    def start(self, process, delay=0.0):
        heapq.heappush(self.due, (self.now + delay, next(self.order), process))

    def signal(self, *event):
        self.happened.add(event)
        for process in self.waiting.pop(event, ()):
            self.start(process)

    def finish(self):
        self.start(self.loop())
        for lane in range(self.lanes):
            self.start(self.worker(lane), self.it.start_up)
            self.start(self.fetcher(lane), self.it.start_up)
        hiccup_at, hiccup_seconds = self.it.hiccup
        while self.due:
            if self.due[0][0] > hiccup_at:
                self.due = [(when + hiccup_seconds, *rest) for when, *rest in self.due]
                self.link_free += hiccup_seconds
                hiccup_at = math.inf
            self.now, _, process = heapq.heappop(self.due)
            wanted = next(process, None)
            if isinstance(wanted, tuple) and wanted not in self.happened:
                self.waiting.setdefault(wanted, []).append(process)
            elif wanted is not None:
                self.start(process, 0 if isinstance(wanted, tuple) else wanted)
        return self.line, Service(*zip(*self.totals, strict=True))

    def count(self, asked=0, sent=0):
        self.totals.append((self.now, self.totals[-1][1] + asked, self.totals[-1][2] + sent))

    def fetcher(self, lane):
        for shard in range(self.it.shards):
            yield "opened", lane, 0 if math.isinf(self.it.ahead) else max(0, shard - self.it.ahead)
            self.count(asked=1000 * self.it.size)
            yield self.it.latency
            for part in range(self.it.size):
                self.link_free = max(self.link_free, self.now) + self.it.transfer
                yield self.link_free - self.now
                self.count(sent=1000)
                self.signal("fetched", lane, shard, part)

    def worker(self, lane):
        for number in range(lane, self.batches, self.lanes):
            shard, part = divmod(number // self.lanes, self.it.size)
            yield "wanted", number
            self.signal("opened", lane, shard)
            yield "fetched", lane, shard, part if self.it.streams else self.it.size - 1
            yield self.it.decode
            self.unfinished -= 1
            self.signal("ready", number)

    def want(self, number):
        self.unfinished += number < self.batches
        self.signal("wanted", number)

    def loop(self):
        depth = self.it.workers * self.it.prefetch
        for number in range(depth):
            self.want(number)
        for number in range(self.batches):
            asked = self.now
            if not depth:
                self.want(number)
            yield "ready", number
            yield HAND_OVER
            if depth:
                self.want(number + depth)
            self.line.add(asked, self.now, BATCH, backlog=self.unfinished)
            yield self.it.step + self.it.first_step * (number == 0)
            self.line.end(self.now)
