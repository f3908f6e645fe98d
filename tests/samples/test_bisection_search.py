"""The decisions of the benchmark_jobs sample's bisection, on timings that are made up."""

import random
from collections import Counter

import pytest

from samples.benchmark_jobs.model import Bisection, Job, Pair, Run
from samples.benchmark_jobs.report import conclude
from samples.benchmark_jobs.search import Search

JOB = Bisection("job", ["run", "{build}"], [str(index) for index in range(64)])


def bisect(seconds, misled=lambda search: False):
    """``seconds`` times the build at an index. A step that is ``misled`` times ``a`` twice."""
    search = Search.among(len(JOB.builds), JOB.min_slowdown)
    while search.verdict is None:
        question, pairs = search.question(), []
        a, b = question.a, question.a if misled(search) else question.b
        while (step := question.answer(pairs, JOB.max_pairs)) is None:
            pairs.append(Pair(len(pairs) + 1, "bot", Run(0, seconds(a)), Run(0, seconds(b))))
        search.note(step)
    return conclude(JOB, search)


def on_a_busy_machine(seconds, seed):
    """Every run varies by 5%, and one in ten takes up to four times as long."""
    chance = random.Random(seed)

    def noisy(build):
        stall = chance.uniform(1, 4) if chance.random() < 0.1 else 1
        return seconds(build) * chance.lognormvariate(0, 0.05) * stall

    return noisy


def slower_from(culprit):
    return lambda build: 1.3 if build >= culprit else 1


def test_every_culprit_is_found_on_a_busy_machine():
    for culprit in range(1, 64):
        for seed in range(5):
            finding = bisect(on_a_busy_machine(slower_from(culprit), f"{culprit} {seed}"))
            assert finding.culprit == str(culprit), (seed, finding.steps)


@pytest.mark.parametrize("last", [1, 0.5])
def test_noise_or_a_speed_up_is_no_regression(last):
    timers = (on_a_busy_machine(lambda build: last if build else 1, seed) for seed in range(200))
    assert Counter(bisect(timer).verdict for timer in timers) == {"no regression": 200}


def test_a_wrong_turn_is_caught_and_the_search_starts_again():
    finding = bisect(slower_from(5), misled=lambda search: len(search.steps) == 1)
    assert (finding.culprit, len(finding.steps)) == ("5", 16)


def test_a_gradual_slowdown_has_no_culprit():
    finding = bisect(lambda build: 1 + build / 100)
    assert (finding.verdict, finding.culprit) == ("inconclusive", None)


def test_one_of_two_regressions_is_found():
    assert bisect(lambda build: slower_from(10)(build) * slower_from(50)(build)).culprit == "50"


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"command": ["run"]}, "the command has no {build}"),
        ({"builds": ["1"]}, "the number of builds must be from 2"),
        ({"builds": [1, 2]}, "builds is a list of strings"),
        ({"min_slowdown": "10%"}, "min_slowdown must be a positive number"),
        ({"max_pairs": 11}, "max_pairs must be from 12"),
        ({"priority": 0}, "priority must be from 1 to 5"),
    ],
)
def test_a_bisection_that_cannot_work_is_refused(fields, message):
    with pytest.raises(ValueError, match=message):
        Bisection(**{"name": "job", "command": ["{build}"], "builds": ["1", "2"], **fields})


def test_each_step_is_on_the_bisections_terms():
    terms = {"pool": "macs", "labels": {"os": "mac"}, "priority": 2, "timeout": 5, "patience": 7}
    job = Bisection("job", ["/opt/{build}/run", "{x}"], ["r1", "r2"], **terms)
    assert job.comparison(0, 1) == Job(
        "job", ["/opt/r1/run", "{x}"], ["/opt/r2/run", "{x}"], **terms
    )
