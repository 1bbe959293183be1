"""`s3throughput run --seconds` ends every script, and never one that is saving."""

import pytest

from .test_script import epochs, finish, start

pytestmark = pytest.mark.slow

SAVING = """
    import os, signal, sys, threading, time

    def save(seconds):
        with open("last.pt", "wb") as file:
            file.write(b"first half, ")
            file.flush()
            time.sleep(seconds)
            file.write(b"second half")
"""
LOADER = """
    import torch
    loader = torch.utils.data.DataLoader(range(10**6), 4)
"""
SAVES_IN_EACH_STEP = """
    for batch in loader:
        save(3)
"""
SAVES_AFTER_CTRL_C = """
    try:
        for batch in loader:
            time.sleep(0.01)
    except KeyboardInterrupt:
        save(14)
"""
HAS_ITS_OWN_HANDLER = """
    asked = []
    signal.signal(signal.SIGINT, lambda *_: asked.append(True))
    for batch in loader:
        time.sleep(0.01)
        if asked == [True]:
            asked.append(save(0))
"""
SAVES_IN_THE_BACKGROUND = """
    log = open("train.log", "w")
    for number, batch in enumerate(loader):
        time.sleep(0.05)
        if number == 10:
            threading.Thread(target=save, args=[6], daemon=True).start()
"""


def assert_whole(folder):
    assert (folder / "last.pt").read_bytes() == b"first half, second half"


@pytest.mark.parametrize(
    "loop",
    [SAVES_IN_EACH_STEP, SAVES_AFTER_CTRL_C, HAS_ITS_OWN_HANDLER, SAVES_IN_THE_BACKGROUND],
    ids=["in each step", "after Ctrl-C", "own handler", "in the background"],
)
def test_a_save_is_never_cut_short(tmp_path, loop):
    code, _, report = finish(start(tmp_path, SAVING + LOADER + loop, "--seconds=4"))
    assert code == 0 and "stopped between two batches" in report, report
    assert "SIGTERM" not in report and epochs(tmp_path)["train"]
    assert_whole(tmp_path)


def test_a_script_with_no_loop_is_ended_between_its_saves(tmp_path):
    loop = """
    log = open("train.log", "w")
    while True:
        save(5)
        time.sleep(0.4)
    """
    code, _, report = finish(start(tmp_path, SAVING + loop, "--seconds=1"))
    assert code == 0 and "no loop over a DataLoader began" in report, report
    assert_whole(tmp_path)


def test_a_file_that_is_saved_again_and_again_is_no_log(tmp_path):
    loop = """
    began = time.monotonic()
    while time.monotonic() < began + 38:
        save(0.7)
    time.sleep(600)
    """
    code, _, report = finish(start(tmp_path, SAVING + loop, "--seconds=1"))
    assert code == 0 and "last.pt is still being written" in report, report
    assert_whole(tmp_path)


def test_a_prefetching_thread_fakes_no_end_of_an_epoch(tmp_path):
    loop = """
    import queue

    def fill(batches):
        try:
            for batch in loader:
                batches.put(batch)
        finally:
            batches.put(None)

    batches = queue.Queue(2)
    threading.Thread(target=fill, args=[batches], daemon=True).start()
    try:
        while batches.get() is not None:
            time.sleep(0.01)
        print("finished")
    except KeyboardInterrupt:
        save(2)
    """
    code, out, report = finish(start(tmp_path, SAVING + LOADER + loop, "--seconds=2"))
    assert (code, out) == (0, "") and "SIGTERM" not in report, report
    assert_whole(tmp_path)


def test_ranks_stop_at_one_batch_and_wait_for_the_one_that_saves(tmp_path):
    loop = """
    torch.distributed.init_process_group("gloo")
    rank = torch.distributed.get_rank()
    try:
        for number, batch in enumerate(loader):
            torch.distributed.all_reduce(batch)
            time.sleep(0.5 if rank == 0 else 0)
    finally:
        os.write(1, b"%d " % number)
        if rank == 0:
            save(5)
    """
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    launcher += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    process = start(tmp_path, SAVING + LOADER + loop, "--seconds=5", launcher=launcher)
    code, out, report = finish(process)
    first, second = out.split()
    assert code == 0 and first == second, report
    assert_whole(tmp_path)
