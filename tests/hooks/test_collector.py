"""Importing the meter into a script must not cost it a full garbage collection."""

import subprocess
import sys
import textwrap


def test_lasting_objects_set_off_no_collection_and_what_was_frozen_stays_so():
    script = """
        import gc, weakref
        from pytest_s3throughput.hooks.collector import making_lasting_objects

        class Checkpoint:
            def __init__(self):
                self.circle = self

        garbage = weakref.ref(Checkpoint())
        with making_lasting_objects():
            before = gc.get_stats()
            kept = [[] for _ in range(10**5)]
            assert gc.get_stats() == before
        assert gc.isenabled() and garbage() is None
        assert not any(young is kept for young in gc.get_objects(0))

        gc.freeze()
        with making_lasting_objects():
            pass
        assert gc.get_freeze_count() > 10**5
    """
    subprocess.run([sys.executable, "-c", textwrap.dedent(script)], check=True)
