import time

import psutil


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (outcome := condition()):
        assert time.monotonic() < deadline, f"{condition} did not come true in {seconds} s"
        time.sleep(0.05)
    return outcome


def has_children(process):
    try:
        return bool(process.children())
    except psutil.NoSuchProcess:  # It was short-lived, as git is.
        return False


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
