"""`s3throughput check` finds and reads the loaders of scripts that know nothing of the plugin."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from ..support.checks import check, script
from ..support.repositories import commit, untouched, write
from ..support.waiting import has_children, has_ended, wait_until

STEP = """
    def step(batch):
        raise SystemExit("a step ran")
"""


@pytest.fixture
def project(tmp_path):
    (tmp_path / "project").mkdir()
    return tmp_path / "project"


def train(*parts):
    return {"train.py": script(STEP + "".join(parts))}


def test_a_script_for_a_gpu_is_measured_without_one_and_runs_no_step(project):
    text = """
    if not torch.cuda.is_available():
        sys.exit("needs a GPU")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="29500")
    torch.distributed.init_process_group("nccl", rank=0, world_size=1)
    torch.cuda.set_device(0)
    torch.distributed.barrier(device_ids=[0])
    model = torch.nn.Linear(4, 1, device="cuda").cuda().to("cuda:0").to(0)
    model = torch.compile(torch.nn.parallel.DistributedDataParallel(model, device_ids=[0]))
    with torch.autocast("cuda"), torch.cuda.stream(torch.cuda.Stream()):
        model(torch.ones(4).pin_memory().to(torch.device("cuda"), non_blocking=True))
    torch.rand(1, generator=torch.Generator(device="cuda"))
    loader = DataLoader(torch.ones(64, 4), 8, shuffle=True, num_workers=1, pin_memory=True)
    for batch in loader:
        step(batch)
    """
    code, output, result = check(project, files=train(text))
    assert (code, result.samples) == (0, 64)
    assert output.startswith("PASSED  the training loader delivers")
    assert "loader, a DataLoader over Tensor with 1 worker, made at train.py:" in output
    if not importlib.import_module("torch").cuda.is_available():
        assert "CUDA, DistributedDataParallel, NCCL, pinned memory, torch.compile" in output


@pytest.mark.slow
@pytest.mark.parametrize(
    ("text", "samples"),
    [
        pytest.param(
            """
    torch.set_default_tensor_type("torch.cuda.FloatTensor")
    model = torch.nn.Linear(4, 1).type("torch.cuda.FloatTensor")
    torch.save(model.state_dict(), "last.pt")
    torch.load("last.pt", map_location=lambda storage, _: storage.cuda(0))
    torch.cuda.memory.reset_peak_memory_stats()
    print(torch.cuda.initial_seed(), torch.cuda.memory_stats()["allocated_bytes.all.peak"])
    with torch.cuda.nvtx.range("epoch"):
        step(next(iter(DataLoader(range(40), 2))))
    """,
            40,
            id="after older uses of CUDA",
        ),
        pytest.param(
            """
    from torch.distributed import fsdp

    store = torch.distributed.HashStore()
    torch.distributed.init_process_group("nccl", store=store, rank=0, world_size=1)
    model = fsdp.FullyShardedDataParallel(torch.nn.Linear(4, 1, device="meta"), device_id=0)
    with fsdp.FullyShardedDataParallel.state_dict_type(model, fsdp.StateDictType.FULL_STATE_DICT):
        model.load_state_dict(torch.nn.Linear(4, 1).state_dict())
    assert model.in_features == model.module.in_features and not model.weight.is_meta
    step(next(iter(DataLoader(range(40), 2))))
    """,
            40,
            id="FSDP",
        ),
        pytest.param(
            """
    def evaluate(loader):
        for batch in loader:
            time.sleep(600)

    loaders = {"val": DataLoader(range(20), 2, shuffle=True), "train": DataLoader(range(40), 2)}
    evaluate(loaders["val"])
    """,
            40,
            id="built before validation",
        ),
        pytest.param(
            """
    with torch.no_grad():
        for batch in DataLoader(range(10**6), 2):
            time.sleep(0.01)
    def train_and_evaluate():
        for batch in DataLoader(range(40), 2):
            step(batch)
    train_and_evaluate()
    """,
            40,
            id="built after validation",
        ),
        pytest.param(
            """
    shape = next(iter(DataLoader(range(20)))).shape
    loader = DataLoader(range(40), 2, shuffle=True)
    step(next(iter(loader)))
    """,
            40,
            id="after a peek",
        ),
        pytest.param(
            """
    class Repeating(DataLoader):
        def __init__(self, *arguments, **options):
            super().__init__(*arguments, **options)
            self.first = next(super().__iter__())

        def __iter__(self):
            yield self.first
            yield from super().__iter__()

    step(next(iter(Repeating(range(40), 2))))
    """,
            42,
            id="opened while it is made",
        ),
        pytest.param(
            """
    from torchdata.stateful_dataloader import StatefulDataLoader

    step(next(iter(StatefulDataLoader(range(40), 2, num_workers=1))))
    """,
            40,
            id="torchdata",
        ),
        pytest.param(
            """
    from torchdata import nodes

    step(next(iter(nodes.Loader(nodes.IterableWrapper([torch.ones(4, 3)] * 10)))))
    """,
            40,
            id="torchdata nodes",
        ),
        pytest.param(
            """
    import lightning

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(4, 1)

        def training_step(self, batch):
            step(batch)

        def validation_step(self, batch):
            self.layer(batch)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 1e-5)

        def train_dataloader(self):
            return DataLoader(torch.ones(40, 4), 5)

        def val_dataloader(self):
            return DataLoader(torch.ones(20, 4), 5)

    lightning.Trainer(accelerator="gpu", devices=1, precision="16-mixed").fit(Model())
    """,
            40,
            id="Lightning",
        ),
        pytest.param(
            """
    import transformers as hf

    model = hf.GPT2LMHeadModel(hf.GPT2Config(vocab_size=99, n_embd=8, n_layer=1, n_head=1))
    row = {"input_ids": [1, 2, 3, 0], "attention_mask": [1, 1, 1, 0], "labels": [1, 2, 3, 0]}
    arguments = hf.TrainingArguments("out", bf16=True, eval_strategy="epoch")
    trainer = hf.Trainer(model, arguments, train_dataset=[row] * 40, eval_dataset=[row] * 20)
    trainer.evaluate()
    trainer.train()
    """,
            40,
            id="Trainer",
        ),
    ],
)
def test_the_training_loader_is_chosen(project, text, samples):
    code, _, result = check(project, files=train(text))
    assert (code, result.samples) == (0, samples)


@pytest.mark.slow
def test_two_likely_loaders_are_listed_and_either_can_be_named(project):
    text = """
    labelled = DataLoader(range(20), 2, shuffle=True)
    unlabelled = DataLoader(range(40), 2, shuffle=True)
    for batches in zip(labelled, unlabelled):
        step(batches)
    """
    code, output, _ = check(project, files=train(text))
    assert code == 2 and "--loader labelled " in output and "--loader unlabelled " in output
    assert check(project, "--loader=unlabelled").result.samples == 40
    code, output, _ = check(project, "--loader=other")
    assert code == 2 and "a step ran" in output


@pytest.mark.slow
def test_a_wrapper_is_measured_too_unless_it_runs_a_model(project):
    text = """
    class Prefetcher:
        def __init__(self, loader):
            self.loader = loader

        def __iter__(self):
            for batch in self.loader:
                time.sleep(0.05)
                yield batch.cuda(), torch.zeros(len(batch), device="cuda")

    def with_teacher(loader, teacher):
        for batch in loader:
            yield teacher(batch)

    loader = DataLoader(torch.ones(40, 4), 4, num_workers=2)
    batches = with_teacher(loader, torch.nn.Linear(4, 1)) if sys.argv[1:] else Prefetcher(loader)
    for batch in batches:
        step(batch)
    """
    result = check(project, files=train(text)).result
    assert result.loader.endswith("read through Prefetcher") and result.settings["workers"] == 2
    assert result.samples_per_second <= 80 and "sleep" in result.hotspots[0].call
    result = check(project, command=["train.py", "teacher"]).result
    assert result.loader.endswith("read without with_teacher(), which runs a model")


@pytest.mark.slow
@pytest.mark.parametrize("first_loop", ["", "next(iter(val_loader))"])
def test_the_stages_behind_a_webloader_are_measured(project, first_loop):
    text = f"""
    import webdataset as wds

    def slow(batch):
        time.sleep(0.05)
        return batch

    val_loader = DataLoader(torch.ones(8, 4), 4)
    train_loader = wds.WebLoader(torch.ones(40, 4), batch_size=4, num_workers=2).map(slow)
    {first_loop}
    for batch in train_loader:
        step(batch)
    """
    result = check(project, files=train(text)).result
    assert result.loader.endswith("read through WebLoader")
    assert result.samples_per_second <= 80 and result.hotspots[0].function == "slow"


@pytest.mark.slow
def test_several_ranks_under_accelerate_are_measured_by_the_first(project):
    text = """
    import accelerate

    accelerator = accelerate.Accelerator()
    train_loader = accelerator.prepare(DataLoader(range(40), 2, shuffle=True))
    for batch in train_loader:
        step(batch)
    """
    commit(project, train(text))
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-port=29511"]
    options = ["--against=HEAD", "--allow=regressed,inconclusive"]  # Its epoch takes 1 ms.
    code, _, result = check(project, *options, command=[*launcher, "train.py"])
    assert (code, result.samples) == (0, 20) and result.comparison.ratio
    assert result.loader.startswith("train_loader") and "first of 2 ranks" in result.loader


FUNCTIONS = """
    def get_batch(split):
        time.sleep(0.01 if split == "train" else 0)
        return torch.ones(4, 3).to("cuda"), torch.ones(4)

    class Reader:
        def __init__(self, size):
            self.size = size

        def next_batch(self):
            time.sleep(0.01)
            return torch.ones(self.size, 3), torch.ones(self.size)

    def main():
        def batches():
            return ((torch.ones(4, 3), torch.ones(4)) for _ in range(10))

        val_reader = Reader(2)
        train_reader = Reader(4)
        weight = torch.nn.Parameter(torch.ones(1))
        get_batch("val"), val_reader.next_batch()
        get_batch("train"), train_reader.next_batch(), batches()
        torch.optim.SGD([weight], 0.1).step()
        step(None)

    main()
"""


@pytest.mark.slow
@pytest.mark.parametrize("name", ["get_batch", "Reader.next_batch", "batches"])
def test_a_function_can_be_the_loader(project, name):
    options = [f"--loader=train.py:{name}", "--budget=20s", "--min-samples-per-second=10"]
    code, _, result = check(project, *options, files=train(FUNCTIONS))
    assert (code, result.settings["batch_size"]) == (0, 4)
    assert result.samples == 40 if name == "batches" else result.samples_per_second <= 400


@pytest.mark.slow
def test_a_script_without_a_dataloader_is_stopped_at_its_first_step(project):
    code, output, _ = check(project, files=train(FUNCTIONS))
    assert code == 2 and "--loader train.py:get_batch " in output and "a step ran" not in output
    code, output, _ = check(project, "--loader=train.py:get_bach")
    assert code == 2 and "Did you mean 'get_batch'?" in output


@pytest.mark.slow
def test_a_rate_gives_the_plan_for_that_many_gpus(project):
    text = """
    def slowly(numbers):
        time.sleep(0.01 * len(numbers))
        return torch.tensor(numbers)

    for batch in DataLoader(range(160), 4, shuffle=True, num_workers=2, collate_fn=slowly):
        step(batch)
    """
    code, output, result = check(project, "--rate=400", "--gpus=8", files=train(text))
    assert code == 0 and "To feed 8 GPUs at 400 samples/s each:" in output
    assert 8 * 5 <= result.plan.workers <= 8 * 8 and str(result.plan) in output
    code, output, _ = check(project, "--gpus=8")
    assert code == 2 and "--gpus needs --rate" in output


@pytest.mark.slow
def test_thresholds_and_findings_fail_an_endless_loader(project):
    text = """
    class Endless(IterableDataset):
        def __iter__(self):
            while True:
                time.sleep(0.01)
                yield torch.ones(4, 3)

    step(next(iter(DataLoader(Endless(), None))))
    """
    options = ["--budget=20s", "--min-samples-per-second=1000"]
    code, output, _ = check(project, *options, files=train(text))
    assert code == 1 and "pass --count 4" in output
    code, output, _ = check(project, *options, "--count=4")
    assert code == 1 and "required at least 1,000" in output and "time.sleep" in output
    files = train("    step(next(iter(DataLoader(range(400), 4))))")
    code, output, _ = check(project, "--forbid=not-shuffled", files=files)
    assert code == 1 and output.startswith("FAILED  forbidden not-shuffled")


@pytest.mark.parametrize(
    ("text", "error", "attribution"),
    [
        ("    open('missing.yaml')", "FileNotFoundError", "unlikely to be the cause"),
        pytest.param(
            "    torch.cuda.is_available() and torch.cuda.CUDAGraph().replay()",
            "CUDAGraph",
            "One of our stand-ins may be the cause",
            marks=pytest.mark.slow,
        ),
        pytest.param(
            "    with torch.no_grad(): assert len([b for b in DataLoader(range(9))]) == 9, 'few'",
            "AssertionError: few",
            "was ended after two batches",
            marks=pytest.mark.slow,
        ),
        pytest.param(
            "    next(iter(DataLoader([{}], collate_fn=lambda rows: rows[0]['mine'])))",
            "KeyError: 'mine'",
            "unlikely to be the cause",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_a_crash_is_shown_with_the_scripts_own_error(project, text, error, attribution):
    if "CUDAGraph" in text and importlib.import_module("torch").cuda.is_available():
        pytest.skip("nothing is stood in for on a GPU")
    code, output, result = check(project, files=train(text))
    assert (code, result) == (2, None) and output.startswith("NOT MEASURED")
    assert error in output and attribution in output and 'train.py", line' in output


@pytest.mark.slow
def test_nothing_of_the_users_is_changed_and_each_side_starts_cold(project, tmp_path):
    text = """
    import pathlib, shutil, tempfile

    for folder in ("out", sys.argv[1]):
        shutil.rmtree(folder)
        os.mkdir(folder)
    pathlib.Path("notes.txt").write_text("rewritten")
    pathlib.Path("train.py").write_text("")
    for cache in (pathlib.Path.home() / ".cache/team", pathlib.Path(tempfile.gettempdir(), "team")):
        cache.mkdir()  # This fails if the cache is there already.
    assert not os.listdir("data_cache")
    pathlib.Path("/dev/shm", sys.argv[2]).touch()
    assert (pathlib.Path.home() / "settings").read_text() == "kept"
    assert os.environ["WANDB_MODE"] == "disabled" and "MLFLOW_TRACKING_URI" not in os.environ
    step(next(iter(DataLoader(range(40), 4))))
    """
    commit(project, train(text) | {".gitignore": "out/\ndata_cache/"})
    write(project, {"out/model.pt": "weights", "notes.txt": "mine", "data_cache/0": "warm"})
    home = tmp_path / "home"
    write(tmp_path, {"runs/last.pt": "weights", "home/.cache/team/a": "", "home/settings": "kept"})
    variables = {"HOME": str(home), "MLFLOW_TRACKING_URI": "http://127.0.0.1:9"}
    options = ["--against=HEAD", "--allow=regressed,inconclusive"]  # Its epoch takes 1 ms.
    staged = Path("/dev/shm", f"staged-{os.getpid()}")
    command = ["train.py", str(tmp_path / "runs"), staged.name]
    with untouched(project, tmp_path / "runs", home / ".cache/team"):
        code, output, _ = check(project, *options, command=command, variables=variables)
    assert code == 0 or (code == 2 and "Our protection of your files may be the cause" in output)
    assert not staged.exists()


@pytest.mark.slow
def test_a_shell_launcher_may_replace_pythonpath_and_leave_a_daemon(project):
    launcher = f"""
        export PYTHONPATH=src
        setsid sleep 654.321 &
        {sys.executable} train.py &
    """
    files = train("    from team import SIZE\n    step(next(iter(DataLoader(range(SIZE)))))")
    files |= {"run.sh": launcher, "src/team.py": "SIZE = 40"}
    command = ["-c", "import os; os.execvp('sh', ['sh', 'run.sh'])"]
    code, _, result = check(project, files=files, command=command)
    assert (code, result.samples) == (0, 40)
    assert not any(
        "654.321" in (it.info["cmdline"] or ()) for it in psutil.process_iter(["cmdline"])
    )


@pytest.mark.slow
def test_a_function_of_the_step_is_given_each_step(project):
    text = """
    def get_batch(step):
        return torch.ones(10, 4, 3)[step], torch.ones(4)

    step(get_batch(0))
    """
    assert check(project, "--loader=train.py:get_batch", files=train(text)).result.samples == 40


READERS = {
    "boto3": "boto3.client('s3').get_object(Bucket='team', Key=key)['Body'].read()",
    "s3fs": "s3fs.S3FileSystem().cat(f'team/{key}')",
    "pipe": "subprocess.check_output([sys.executable, 'cat.py', key])",
    "obstore": "obstore.store.S3Store('team', client_options={'timeout': '9s'}).get(key).bytes()",
}


@pytest.mark.slow
def test_every_client_reads_a_source_of_several_formats(project, run):
    text = f"""
    import boto3, obstore.store, s3fs, subprocess

    class Objects(Dataset):
        def __len__(self):
            return 4

        def __getitem__(self, number):
            key = ["0.jpg", "1.jpg", "a.tar", "b.tar"][number]
            assert bytes(eval({[*READERS.values()]}[number])) == key.encode()
            return number

    boto3.client("s3").put_object(Bucket="team", Key="0.jpg.lock", Body=b"")
    step(next(iter(DataLoader(Objects(), 2))))
    """
    files = {f"data/{name}": name for name in ("0.jpg", "1.jpg", "a.tar", "b.tar")}
    files["cat.py"] = (
        f"import boto3, sys\nkey = sys.argv[1]\nprint(end={READERS['boto3']}.decode())"
    )
    write(project, files | train(text))
    with untouched(project):
        code, _, result = check(project, "--source=data")
    assert (code, result.requests["GET"]) == (0, 4)

    test = f"""
        @pytest.mark.s3_dataset(source={str(project / "data")!r})
        @pytest.mark.throughput
        def test_script(s3_dataset, throughput_meter, monkeypatch):
            monkeypatch.chdir({str(project)!r})
            assert throughput_meter.script([{sys.executable!r}, "train.py"]).samples == 4
    """
    run(test).assert_outcomes(passed=1)


@pytest.mark.slow
def test_placeholders_fail(project):
    text = """
    import boto3

    class Forgiving(Dataset):
        def __len__(self):
            return 8

        def __getitem__(self, number):
            try:
                return len(s3.get_object(Bucket="team", Key=str(number))["Body"].read())
            except Exception:
                return 0

    s3 = boto3.client("s3")
    step(next(iter(DataLoader(Forgiving(), 2))))
    """
    files = train(text) | {f"data/{number}": "bytes" for number in range(6)}
    code, output, _ = check(project, "--source=data", files=files)
    assert code == 1 and "placeholder" in output


@pytest.mark.slow
def test_without_a_source_nothing_is_written_to_the_store(project, minio):
    text = f"""
    import boto3

    boto3.client("s3", endpoint_url={minio.url!r}).put_object(Bucket={minio.bucket!r}, Key="a")
    """
    code, output, _ = check(project, files=train(text))
    assert code == 2 and "stopped a PUT to S3" in output


@pytest.mark.slow
def test_a_killed_check_leaves_no_process_and_no_folder(project, tmp_path, monkeypatch):
    write(project, train("    step(next(iter(DataLoader(range(10**9), 4, num_workers=1))))"))
    (tmp_path / "temp").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "temp"))
    words = [sys.executable, "-m", "pytest_s3throughput.cli", "check", sys.executable, "train.py"]
    with subprocess.Popen(words, cwd=project) as process:
        command = psutil.Process(process.pid)
        wait_until(lambda: any(map(has_children, command.children())), 100)
        family = command.children(recursive=True)
        process.kill()
    wait_until(lambda: all(map(has_ended, family)))
    wait_until(lambda: not [*(tmp_path / "temp").iterdir()])
