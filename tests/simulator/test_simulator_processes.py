"""A simulator of several processes is one store: one set of counts, one link, one run of faults."""

import asyncio
import contextlib
import http.client
import os
import re
import signal
import socket
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import boto3
import psutil
import pytest
from botocore.config import Config
from botocore.exceptions import ClientError

from pytest_s3throughput.simulator import server
from pytest_s3throughput.simulator.conditions import Faults
from pytest_s3throughput.simulator.connection import Timers, arrival_time, ask_for_stamps
from pytest_s3throughput.simulator.control import merged_totals

from ..support.rig import Clock, image_bytes, read_all, write_files
from ..support.waiting import wait_until

SIZE = 100_000


@pytest.fixture
def simulator(rig, tmp_path):
    def start(processes=3, **settings):
        rig.configure(simulator_processes=processes, **settings)
        return rig.resources.backends.simulator(
            write_files(tmp_path / "served", {"k": bytes(SIZE)})
        )

    return start


def get(endpoint, bucket="s3throughput"):
    """On a new connection, and so from the next process."""
    with contextlib.closing(http.client.HTTPConnection(urlsplit(endpoint).netloc)) as connection:
        connection.request("GET", f"/{bucket}/k")
        reply = connection.getresponse()
        reply.read()
        return reply.status


def are_gone(pids):
    def is_gone(pid):
        try:
            return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    return all(map(is_gone, pids))


def test_every_process_serves_and_any_reports_for_all(simulator):
    backend = simulator()
    assert {get(backend.location.endpoint_url) for _ in range(9)} == {200}
    for _ in range(3):
        traffic = backend.traffic()
        assert (traffic.requests, traffic.bytes_fetched) == ({"GET": 9}, 9 * SIZE)
    served = backend.served(60)
    assert (served[0][1:], served[-1][1:]) == ((0, 0), (9 * SIZE, 9 * SIZE))
    assert served == sorted(served, key=lambda point: -point.seconds_ago)
    log = backend.take_log()
    assert len({sent.connection for sent in log}) == 9
    assert sorted(sent.connection % 3 for sent in log) == [0, 0, 0, 1, 1, 1, 2, 2, 2]
    assert log == sorted(log, key=lambda sent: sent.start) and not backend.take_log()


def test_the_link_is_shared(simulator):
    endpoint = simulator(bandwidth=30 * SIZE).location.endpoint_url
    began = time.monotonic()
    with ThreadPoolExecutor(6) as pool:
        assert set(pool.map(get, [endpoint] * 18)) == {200}
    assert time.monotonic() - began > 0.95 * 18 / 30


def test_faults_do_not_depend_on_the_number_of_processes(simulator):
    def statuses(backend, **faults):
        backend.set_faults(Faults(**faults))
        return [get(backend.location.endpoint_url) for _ in range(30)]

    single = simulator(1)
    three = simulator(3)
    drawn = statuses(single, errors=0.5)
    assert drawn == statuses(three, errors=0.5) and set(drawn) == {200, 500}
    assert statuses(three, request_limit=1.001).count(200) < 3


def test_a_loader_is_counted_whole_and_no_helper_is_taken_for_it(rig):
    dataset = rig.configure(simulator_processes=2).dataset()
    assert len(read_all(dataset, concurrency=4)) == 48
    assert rig.meter().run(dataset.loader(8, concurrency=4)).requests == {"GET": 48}
    leader, helper = rig.resources.backends.pids()
    assert [child.pid for child in psutil.Process(leader).children()] == [helper]


@pytest.mark.slow
def test_a_run_keeps_one_simulator_for_its_sources(run, pytester):
    for name in "abc":
        write_files(pytester.path / name, {"0.jpg": image_bytes()})
    source = """
        import psutil

        SOURCES = [pytest.param(marks=pytest.mark.s3_dataset(source=name)) for name in "abccab"]

        @pytest.mark.throughput
        @pytest.mark.parametrize([], SOURCES)
        def test_it(s3_dataset, throughput_meter):
            assert throughput_meter.run(s3_dataset.loader(1, decode=False)).samples == 1
            commands = [" ".join(child.cmdline()) for child in psutil.Process().children()]
            assert 1 <= sum("simulator.server" in command for command in commands) <= 2
    """
    run(source).assert_outcomes(passed=6)


def test_writes_and_their_cut_hold_across_processes(rig):
    place = rig.configure(simulator_processes=3).checkpoint()
    area = rig.checkpoints.area
    once = Config(retries={"total_max_attempts": 1})
    clients = [boto3.client("s3", config=once) for _ in range(3)]
    area.cut_after(2)
    for number in range(2):
        clients[number].put_object(Bucket=place.bucket, Key=f"{number}", Body=b"abc")
    with pytest.raises(ClientError, match="cut off"):
        clients[2].put_object(Bucket=place.bucket, Key="2", Body=b"abc")
    assert (area.cut_after(None), area.cut_after(None)) == (3, 0)
    assert clients[2].get_object(Bucket=place.bucket, Key="0")["Body"].read() == b"abc"
    assert area.traffic().requests == {"PUT": 3, "GET": 1}
    assert [sent.operation for sent in area.log(0)] == ["PUT", "PUT", "PUT", "GET"]


@pytest.mark.parametrize("victim", [0, 2])
def test_the_end_of_any_process_ends_all(simulator, victim):
    backend = simulator()
    os.kill(backend.pids[victim], signal.SIGKILL)
    wait_until(lambda: are_gone(backend.pids))
    assert not backend.alive


def test_serve_adds_its_counts_up_after_ctrl_c(tmp_path):
    command = [sys.executable, "-m", "pytest_s3throughput.cli", "serve"]
    command += [write_files(tmp_path, {"k": b"x"}), "--s3-simulator-processes=3"]
    with subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(
            signal.SIGINT, signal.SIG_DFL
        ),  # a background job's is off
    ) as it:
        try:
            endpoint = re.search(r"http://\S+", it.stdout.readline())[0]
            helpers = [child.pid for child in psutil.Process(it.pid).children()]
            assert [get(endpoint, "data") for _ in range(4)] == [200] * 4
        finally:
            os.killpg(it.pid, signal.SIGINT)
        assert "served 4 requests" in it.stdout.read()
    assert it.returncode == 0 and len(helpers) == 2
    wait_until(lambda: are_gone(helpers))


@pytest.mark.parametrize(("cores", "processes"), [(1, 1), (7, 1), (32, 8), (192, 16)])
def test_one_process_for_every_four_cores(monkeypatch, cores, processes):
    monkeypatch.setattr(server, "usable_cores", lambda: cores)
    assert server.default_processes() == processes


def test_running_totals_add_up():
    first = [(9, 10, 10), (3, 30, 20), (1, 30, 30)]
    second = [(7, 1, 1), (2, 2, 2)]
    assert merged_totals([first, second]) == [(7, 11, 11), (3, 31, 21), (2, 32, 22), (1, 32, 32)]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux stamps TCP")
def test_a_request_arrives_before_it_is_read():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        ask_for_stamps(listener)
        time.sleep(0.2)  # the kernel switches stamps on in the background
        with socket.create_connection(listener.getsockname()) as client:
            before = time.monotonic()
            client.send(b"GET")
            time.sleep(0.05)
            with listener.accept()[0] as accepted:
                arrived = arrival_time(accepted)
                assert before - 0.001 < arrived < time.monotonic() - 0.049
                assert accepted.recv(9) == b"GET"


@pytest.mark.parametrize("lag", [0, 0.0004, 0.0012])
def test_timers_are_on_time_though_the_loop_is_late(lag):
    clock = Clock()

    class Loop:
        def create_future(self):
            return asyncio.get_running_loop().create_future()

        def call_later(self, delay, ring):
            assert delay * 1000 == pytest.approx(round(delay * 1000))
            clock.sleep(delay + lag)
            return asyncio.get_running_loop().call_soon(ring)

    async def errors():
        timers = Timers(Loop(), clock)
        found = []
        for number in range(300):
            due = clock() + 0.005 + number * 0.000137 % 0.001
            await timers.until(due)
            found.append(clock() - due)
        return found[20:]

    assert abs(statistics.fmean(asyncio.run(errors()))) < 0.00005
