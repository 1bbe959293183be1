"""The search, on made-up histories whose comparisons take no time."""

import math
import random

import pytest

from pytest_s3throughput.history.search import CannotRun, Direction, OutOfTime, Reading, search

SEEDS = range(200)


class Project:
    """`steps` gives the factor by which a commit changes the rate."""

    def __init__(self, steps, commits=64, broken=(), noise=0.0, seed=0, most=math.inf):
        self.rates = [1.0]
        for commit in range(1, commits + 1):
            self.rates.append(self.rates[-1] * steps.get(commit, 1))
        self.broken = set(broken)
        self.noise = noise
        self.most = most
        self.random = random.Random(seed)
        self.asked = []

    def compare(self, base, candidate, is_final):
        if len(self.asked) >= self.most:
            raise OutOfTime
        self.asked.append((base, candidate, is_final))
        for commit in (candidate, base):
            if commit in self.broken:
                raise CannotRun(commit, "it crashes")
        ratio = self.measured(base, candidate, is_final)
        return Reading(ratio, is_proven_slower=ratio < 0.88)

    def measured(self, base, candidate, is_final):
        noise = self.noise / 2 if is_final else self.noise
        return self.rates[candidate] / self.rates[base] * self.random.lognormvariate(0, noise)

    def search(self):
        return search(len(self.rates), self.compare)


def found(history):
    return [(each.kind, each.before, each.after, each.direction) for each in history.changes]


def as_steps(steps):
    return [
        ("step", commit - 1, commit, "slower" if factor < 1 else "faster")
        for commit, factor in sorted(steps.items())
    ]


def test_two_steps_are_named_in_few_comparisons_and_each_is_confirmed():
    counts = []
    for seed in SEEDS:
        chance = random.Random(seed)
        steps = {commit: chance.uniform(0.4, 0.8) for commit in chance.sample(range(1, 65), 2)}
        project = Project(steps, noise=0.02, seed=seed)
        history = project.search()
        assert found(history) == as_steps(steps) and not history.doubts, seed
        assert all((commit - 1, commit, True) in project.asked for commit in steps)
        assert history.curve[64] == pytest.approx(project.rates[64], rel=0.25)
        counts.append(len(project.asked))
    assert sum(counts) / len(counts) < 20


def test_what_is_left_over_beside_a_step_takes_one_comparison():
    project = Project({1: 0.5})
    assert found(project.search()) == as_steps({1: 0.5})
    assert [pair[:2] for pair in project.asked if 1 <= pair[0] < 16] == [(1, 16)]


def test_a_partial_recovery_is_found_wherever_it_lies():
    for seed in SEEDS:
        first, second = sorted(random.Random(seed).sample(range(1, 65), 2))
        steps = {first: 0.5, second: 1.5}
        assert found(Project(steps, noise=0.02, seed=seed).search()) == as_steps(steps), seed


def test_a_full_recovery_is_found_if_a_quarter_of_the_range_lies_between():
    steps = {20: 0.5, 37: 2}
    assert found(Project(steps).search()) == as_steps(steps)


@pytest.mark.parametrize("commits", range(1, 8))
def test_each_step_of_a_short_range_is_found(commits):
    for commit in range(1, commits + 1):
        assert found(Project({commit: 0.5}, commits).search()) == as_steps({commit: 0.5})


def test_unchanged_code_takes_five_comparisons():
    project = Project({})
    history = project.search()
    assert not history.changes and history.is_finished and len(project.asked) == 5


def test_no_innocent_commit_is_named_however_wild_the_estimates_are():
    class Wild(Project):
        def measured(self, base, candidate, is_final):
            ratio = super().measured(base, candidate, is_final)
            is_wild = not is_final and self.random.random() < 0.2
            return ratio * self.random.choice([0.5, 2]) if is_wild else ratio

    named = 0
    for seed in SEEDS:
        history = Wild({40: 0.6}, noise=0.02, seed=seed).search()
        steps = [change for change in found(history) if change[0] == "step"]
        assert steps in ([], as_steps({40: 0.6})), seed
        named += len(steps)
    assert named > 0.8 * len(SEEDS)


def test_a_step_that_one_estimate_missed_is_found_all_the_same():
    class Blind(Project):
        def measured(self, base, candidate, is_final):
            is_first_time = self.asked.count((0, 8, False)) == 1
            if (base, candidate) == (0, 8) and is_first_time:
                return 1.0
            return super().measured(base, candidate, is_final)

    assert found(Blind({3: 0.6}).search()) == as_steps({3: 0.6})


@pytest.mark.parametrize(("factor", "direction"), [(0.99, "slower"), (1.01, "faster")])
def test_a_creep_is_reported_as_its_range_beside_a_step(factor, direction):
    steps = dict.fromkeys(range(33, 65), factor) | {10: 0.5}
    history = Project(steps).search()
    assert found(history) == [*as_steps({10: 0.5}), ("creep", 32, 64, direction)]
    assert history.changes[1].ratio == pytest.approx(factor**32)


def test_a_noisy_creep_blames_no_commit():
    for seed in SEEDS:
        history = Project(dict.fromkeys(range(1, 65), 0.995), noise=0.02, seed=seed).search()
        assert [change.kind for change in history.changes] == ["creep"], seed


def test_a_step_in_another_figure_than_the_rate_is_followed():
    def compare(base, candidate, is_final):
        is_slower = base < 23 <= candidate
        return Reading(1.0, is_slower, Direction.SLOWER if is_slower else None)

    assert found(search(65, compare)) == as_steps({23: 0.5})


def test_a_step_is_placed_as_closely_as_the_commits_that_run_allow():
    for seed in SEEDS:
        chance = random.Random(seed)
        broken = set(chance.sample(range(1, 64), 20))
        guilty = chance.randrange(1, 65)
        history = Project({guilty: 0.5}, broken=broken).search()
        before = max(set(range(guilty)) - broken)
        after = min(set(range(guilty, 65)) - broken)
        assert found(history) == [("step", before, after, "slower")], seed
        assert set(range(before + 1, after)) <= history.skipped.keys() <= broken


def test_ends_that_cannot_run_are_passed_quickly():
    project = Project({38: 0.5, 58: 0.5}, broken=[*range(37), *range(59, 65)])
    history = project.search()
    assert found(history) == as_steps({38: 0.5, 58: 0.5})
    assert (min(history.curve), max(history.curve)) == (37, 58) and len(history.skipped) < 16


def test_a_command_that_never_runs_is_given_up_soon():
    project = Project({}, broken=range(65))
    history = project.search()
    assert not history.curve and len(project.asked) <= 12


def test_a_commit_that_fails_only_later_is_not_blamed():
    class Flaky(Project):
        def compare(self, base, candidate, is_final):
            if is_final:
                raise CannotRun(base, "out of memory")
            return super().compare(base, candidate, is_final)

    history = Flaky({9: 0.5}).search()
    assert not history.changes and not history.skipped
    assert [(doubt.kind, doubt.after) for doubt in history.doubts] == [("incomparable", 9)]


def test_a_spent_budget_leaves_the_range_that_holds_the_step():
    for most in range(1, len(asked_for({40: 0.5}))):
        project = Project({40: 0.5}, most=most)
        history = project.search()
        (known,) = [*history.changes, *history.doubts]
        assert not history.is_finished and known.before < 40 <= known.after
        assert known.kind == ("step" if (39, 40, True) in project.asked else "unfinished")


def asked_for(steps):
    project = Project(steps)
    project.search()
    return project.asked
