"""`s3throughput run`, on scripts that know nothing of the plugin."""

import os
import signal
import subprocess
import sys
import textwrap

import psutil
import pytest

from pytest_s3throughput import load_results

from ..support.rig import write_files
from ..support.waiting import has_ended, wait_until

COMMAND = [sys.executable, "-m", "pytest_s3throughput.cli", "run"]
DATA = """
    import boto3, torch
    from torch.utils.data import DataLoader

    class Objects(torch.utils.data.Dataset):
        s3 = None

        def __len__(self):
            return 48

        def __getitem__(self, number):
            self.s3 = self.s3 or boto3.client("s3")
            data = self.s3.get_object(Bucket="team", Key=f"{number}.wav")["Body"].read()
            return torch.tensor([*data], dtype=torch.float32) + torch.rand(4)

    def make_loader():
        return DataLoader(Objects(), batch_size=4, shuffle=True, num_workers=1)
"""
FORK = 'import multiprocessing; multiprocessing.set_start_method("fork")  # no script has a main'
LOOP = """
    import sys, torch
    from torch.utils.data import DataLoader
    from team import make_loader

    torch.manual_seed(0)
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), 1e-5)
    train, val = make_loader(), DataLoader(torch.ones(20, 4), 5)
    for epoch in range(2):
        for batch in val:
            model(batch)
        for batch in train:
            model(batch).sum().backward()
            optimizer.step()
    print(model.weight.tolist(), torch.rand(1), sys.argv[1:], sys.stdin.read())
    sys.exit(7)
"""
ENDLESS = """
    import atexit, pathlib, team, time, torch

    atexit.register(pathlib.Path("unwound").touch)
    for number, batch in enumerate(torch.utils.data.DataLoader(range(10**6), 4, num_workers=1)):
        time.sleep(0.01)
        if number == 20:
            pathlib.Path("began").touch()
"""


@pytest.fixture
def project(tmp_path):
    return write_files(tmp_path, {f"data/{n}.wav": bytes([n] * 4) for n in range(48)})


def start(project, script, *options, launcher=(), arguments=()):
    (project / "train.py").write_text(textwrap.dedent(script))
    (project / "team.py").write_text(textwrap.dedent(DATA) + FORK)
    command = [*COMMAND, "--json=r.json", "--s3-latency=none", *options, "--", sys.executable]
    return subprocess.Popen(
        [*command, *launcher, "train.py", *arguments],
        cwd=project,
        env=os.environ | {"HF_HUB_OFFLINE": "1"},
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a job may ignore it
        **dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE),
    )


def finish(process, typed=""):
    out, report = process.communicate(typed, timeout=200)
    return process.returncode, out, report


def epochs(project):
    results = load_results(project / "r.json")
    return {r.test.partition("#")[2]: [epoch.samples for epoch in r.epochs] for r in results}


@pytest.mark.slow
def test_a_plain_loop_trains_alike_and_its_printed_test_passes(project, pytester, monkeypatch):
    given = {"arguments": ["--lr", "3", "--json", "a b"]}
    code, out, report = finish(
        start(project, LOOP, "--source=data", "--html=r.html", "--rate=100", **given), "hi"
    )
    assert code == 7 and out.endswith("['--lr', '3', '--json', 'a b'] hi\n"), report
    assert epochs(project) == {"train": [48, 48], "val": [20, 20]}
    assert "96 GET" in report and "made at team.py:17" in report
    assert "train.py" in (project / "r.html").read_text()

    unwatched = start(project, LOOP, "--source=data", launcher=["-E"], **given)
    code, alone, said = finish(unwatched, "hi")
    assert (code, alone) == (7, out) and "NOT MEASURED: the script ended with status 7" in said

    printed = report[report.index("import pytest") : report.index("\nTo feed 1 GPU at 100")]
    floorless = printed.replace("min_samples_per_second=", "min_samples_per_second=0.001 * ")
    (project / "test_it.py").write_text(floorless)
    monkeypatch.chdir(project)
    pytester.runpytest_subprocess("--s3-latency=none").assert_outcomes(passed=1)
    assert "..." not in printed and 'loader="train"' in printed


@pytest.mark.slow
def test_lightning(project):
    script = """
        import lightning, torch
        from team import make_loader

        class Model(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.layer = torch.nn.Linear(4, 1)

            def training_step(self, batch):
                return self.layer(batch).sum()

            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), 1e-5)

            validation_step = training_step

        val = torch.utils.data.DataLoader(torch.ones(40, 4), 5)
        lightning.Trainer(max_epochs=2, accelerator="cpu").fit(Model(), make_loader(), val)
    """
    code, _, report = finish(start(project, script, "--source=data"))
    assert code == 0 and epochs(project) == {"train": [48, 48], "val": [40, 40]}, report
    assert "as a sanity check is" in report


@pytest.mark.slow
def test_hugging_face(project):
    script = """
        import transformers as hf

        model = hf.GPT2LMHeadModel(hf.GPT2Config(vocab_size=99, n_embd=8, n_layer=1, n_head=1))
        row = {"input_ids": [1, 2, 3, 0], "attention_mask": [1, 1, 1, 0], "labels": [1, 2, 3, 0]}
        arguments = hf.TrainingArguments("out", num_train_epochs=2, eval_strategy="epoch")
        hf.Trainer(model, arguments, train_dataset=[row] * 60, eval_dataset=[row] * 20).train()
    """
    code, _, report = finish(start(project, script))
    assert code == 0 and epochs(project) == {"train": [60, 60], "val": [20, 20]}, report
    train = load_results(project / "r.json")[0]
    assert (train.tokens, train.padding) == (360, 0.25)


@pytest.mark.slow
def test_torchrun(project):
    script = """
        import torch
        from torch.utils.data import DataLoader, DistributedSampler
        from team import Objects

        torch.distributed.init_process_group("gloo")
        for batch in DataLoader(Objects(), 4, sampler=DistributedSampler(Objects())):
            torch.distributed.all_reduce(batch)
        torch.distributed.destroy_process_group()
    """
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    launcher += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    code, _, report = finish(start(project, script, "--source=data", launcher=launcher))
    assert code == 0 and epochs(project) == {"train": [48]}, report
    assert [rank.samples for rank in load_results(project / "r.json")[0].ranks] == [24, 24]


@pytest.mark.slow
@pytest.mark.parametrize(("how", "expected"), [("seconds", 0), ("Ctrl-C", 130), ("SIGTERM", 143)])
def test_an_endless_script_is_reported_when_it_is_stopped(project, how, expected):
    options = ["--seconds=3"] if how == "seconds" else []
    process = start(project, ENDLESS, *options)
    wait_until((project / "began").exists, 100)
    family = psutil.Process(process.pid).children(recursive=True)
    if how == "Ctrl-C":
        os.killpg(process.pid, signal.SIGINT)
    elif how == "SIGTERM":
        process.terminate()
    code, _, report = finish(process)
    assert code == expected and epochs(project)["train"][0] >= 80, report
    assert "throughput_meter.script(" in report and (project / "unwound").exists() == (
        how != "SIGTERM"
    )
    wait_until(lambda: all(map(has_ended, family)))


@pytest.mark.slow
def test_a_fault_of_ours_never_stops_the_script_and_its_own_errors_reach_it(project):
    script = """
        import torch
        from torch.utils.data import DataLoader

        class Broken(list):
            def __getitem__(self, number):
                raise KeyError("mine")

        try:
            next(iter(DataLoader(Broken([1]))))
        except KeyError as error:
            print(error)
        print(sum(1 for _ in DataLoader(range(8), 2, collate_fn=lambda _: object())))
        total = 0
        for batch in DataLoader(range(10), 2):
            total += int(batch.sum())
            from pytest_s3throughput.meter.timeline import Timeline
            Timeline.add = None
        print(total)
    """
    code, out, report = finish(start(project, script))
    assert (code, out.split()) == (0, ["'mine'", "4", "45"]), report
    assert "measuring failed, and the script went on" in report


@pytest.mark.slow
def test_without_an_optimizer_names_and_autograd_tell_the_loaders_apart(project):
    script = """
        import torch
        from torch.utils.data import DataLoader

        def evaluate():
            list(DataLoader(range(8), 2))

        evaluate()
        with torch.no_grad():
            list(DataLoader(range(12), 2))
        list(DataLoader(range(16), 2))
    """
    finish(start(project, script))
    assert epochs(project) == {"train": [16], "val": [8], "val-2": [12]}


@pytest.mark.slow
def test_loaders_are_told_apart_by_their_place(project):
    script = """
        from torch.utils.data import DataLoader

        for epoch in range(2):
            list(DataLoader(range(8), 2, drop_last=True, collate_fn=lambda rows: rows))
        list(DataLoader(range(8), 2, drop_last=True, collate_fn=lambda rows: rows))
    """
    finish(start(project, script))
    assert epochs(project) == {"train": [8, 8], "train-2": [8]}


@pytest.mark.slow
def test_a_function_is_measured_and_stopped_and_a_cpu_step_is_no_accelerator(project):
    script = """
        import time, torch

        def get_batch(split):
            return torch.ones(4, 3), torch.ones(4)

        def train_and_evaluate():
            for number in range(10**6):
                get_batch("val" if number % 10 == 9 else "train")
                time.sleep(0.01)

        train_and_evaluate()
    """
    code, _, report = finish(start(project, script, "--loader=train.py:get_batch", "--seconds=15"))
    train, val = load_results(project / "r.json")
    assert code == 0 and train.test.endswith("#train") and train.samples > 5 * val.samples
    assert train.bottleneck == "step" and 'loader="train.py:get_batch")' in report
    assert "s3throughput: #train so far: " in report


@pytest.mark.slow
def test_the_printed_test_has_no_floor_on_a_count_that_nothing_confirms(project):
    script = """
        import torch

        class Clips(torch.utils.data.IterableDataset):
            def __iter__(self):
                return (torch.ones(200, 4, 16) for _ in range(8))

        list(torch.utils.data.DataLoader(Clips(), batch_size=None))
    """
    report = finish(start(project, script))[2]
    printed = report[report.index("import pytest") : report.index("\nwrote ")]
    assert "min_samples_per_second" not in printed and "max_regression" in printed
    compile(printed, "test_it.py", "exec")


def test_without_a_source_the_environment_is_left_alone(project, monkeypatch):
    script = (
        "OURS = 'PYTHONPATH', 'S3THROUGHPUT_SITE'\n"
        "import os; print(sorted(it for it in os.environ.items() if it[0] not in OURS), mine)"
    )
    write_files(project, {"own/sitecustomize.py": b"import builtins; builtins.mine = 1"})
    monkeypatch.setenv("PYTHONPATH", str(project / "own"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    _, out, _ = finish(start(project, script))
    alone = subprocess.check_output([sys.executable, "train.py"], cwd=project, env=os.environ)
    assert out == alone.decode()


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        ([], 2, "name a command"),
        (["--", "no-such-program"], 127, "command not found"),
        (["--source=nowhere", "--", "true"], 2, "nowhere is not a folder"),
        (["--json=data/0.wav/r.json", "--", "true"], 2, "cannot write"),
    ],
)
def test_bad_usage_is_named_before_the_script_starts(project, arguments, code, message):
    done = subprocess.run([*COMMAND, *arguments], cwd=project, capture_output=True, text=True)
    assert done.returncode == code and message in done.stderr


@pytest.mark.slow
def test_a_long_first_epoch_is_profiled_for_a_minute_only(project):
    script = """
        import sys, threading, time
        from torch.utils.data import DataLoader

        class Slow:
            def __len__(self):
                return 750

            def __getitem__(self, number):
                time.sleep(0.1)
                return number

        usual = sys.getswitchinterval()
        are_usual = []
        are_sampled = []
        for _ in DataLoader(Slow()):
            are_usual.append(sys.getswitchinterval() == usual)
            are_sampled.append(any("stacks" in thread.name for thread in threading.enumerate()))
        print(are_sampled[10], any(are_sampled[620:]), all(are_usual[620:]))
        print(sum(are_usual[:500]) > 400)
    """
    code, out, report = finish(start(project, script))
    assert (code, out) == (0, "True False True\nTrue\n"), report
    (hotspot, *_) = load_results(project / "r.json")[0].hotspots
    assert hotspot.seconds_per_sample == pytest.approx(0.1, rel=0.15)


@pytest.mark.slow
def test_placeholders_of_any_client_void_a_scripts_figures_and_do_not_stop_it(project):
    script = """
        import os, urllib.request
        from torch.utils.data import DataLoader

        class Forgiving:
            def __len__(self):
                return 49

            def __getitem__(self, number):
                url = f"{os.environ['AWS_ENDPOINT_URL']}/team/{number}.wav"
                try:
                    return len(urllib.request.urlopen(url).read())
                except OSError:
                    return 0

        print(len(list(DataLoader(Forgiving(), 7))))
    """
    code, out, report = finish(start(project, script, "--source=data"))
    assert (code, out) == (0, "7\n")
    assert "NOT MEASURED: samples were made up" in report and "48.wav" in report


@pytest.mark.slow
@pytest.mark.parametrize("objects", [48, 49])
def test_what_a_dataset_downloads_when_it_is_made_is_audited(project, objects):
    script = f"""
        import boto3
        from torch.utils.data import DataLoader

        s3 = boto3.client("s3")

        def size(key):
            try:
                return len(s3.get_object(Bucket="team", Key=key)["Body"].read())
            except s3.exceptions.NoSuchKey:
                return 0

        class WithOptionalLabels(list):
            def __getitem__(self, number):
                return super().__getitem__(number) + size(f"{{number}}.json")

        sizes = WithOptionalLabels(size(f"{{number}}.wav") for number in range({objects}))
        list(DataLoader(sizes, 7))
    """
    code, _, report = finish(start(project, script, "--source=data"))
    assert code == 0 and ("samples were made up" in report) == (objects == 49), report


NAMED_FUNCTIONS = {
    "an array": """
        import numpy

        def get_batch(number):
            return numpy.full((4, 3), number)

        assert [get_batch(number)[0, 0] for number in range(9)] == [*range(9)]
    """,
    "an end of an epoch": """
        def get_batch(batches):
            return next(batches)

        for epoch in range(2):
            batches = iter([[1, 2], [3, 4], [5, 6]])
            assert len(list(iter(lambda: get_batch(batches), None))) == 3
    """,
    "threads": """
        import time
        from concurrent.futures import ThreadPoolExecutor

        def get_batch(number):
            time.sleep(0.002)
            return [number] * 4

        get_batch(0)
        with ThreadPoolExecutor(4) as pool:
            assert [batch[0] for batch in pool.map(get_batch, range(200))] == [*range(200)]
    """,
}


@pytest.mark.parametrize("case", NAMED_FUNCTIONS)
def test_each_call_of_a_named_function_gets_its_own_result(project, case):
    code, _, report = finish(start(project, NAMED_FUNCTIONS[case], "--loader=train.py:get_batch"))
    assert code == 0 and epochs(project), report
    assert ("NOT MEASURED" in report) == (case == "threads"), report
