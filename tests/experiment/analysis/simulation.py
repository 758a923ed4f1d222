"""Experiments with a known truth, to count how often the intervals and verdicts are wrong."""

from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy.special import ndtr

from curlora.experiment.analysis import metrics
from curlora.experiment.analysis.comparisons import compare
from curlora.experiment.analysis.study import Study
from curlora.stats.intervals import estimate
from curlora.stats.paired import trajectories
from curlora.store.measurements import Windows
from tests.experiment.analysis.synthetic import answers, make_records, make_run, score, two_tasks


@dataclass(frozen=True)
class World:
    """A row is right if the model's skill, a seed's luck and some noise exceed its hardness."""

    seeds: int = 3
    seed_spread: float = 0.1
    rows: int = 200
    group_size: int = 1
    skill: float = 0.8
    noise: float = 0.3

    def true_score(self, skill):
        return ndtr(skill / np.sqrt(1 + self.seed_spread**2 + self.noise**2))

    def sampler(self, random):
        """Scores one sample of rows, as often as it is called. A group's rows are alike."""
        groups = np.arange(self.rows) // self.group_size
        hardness = random.normal(size=self.rows)[groups]
        noise_of = groups if self.group_size > 1 else slice(None)
        names = groups.astype(str).tolist() if self.group_size > 1 else None

        def scored(skill):
            luck = (
                random.normal(0, self.seed_spread)
                + random.normal(0, self.noise, self.rows)[noise_of]
            )
            return answers(skill + luck > hardness, names)

        return scored

    def coverage(self, trials, seed=0):
        """Of a score, a before-and-after difference and a perplexity ratio."""
        random, hits = np.random.default_rng(seed), []
        before, after = self.true_score(self.skill), self.true_score(self.skill - 0.2)
        for _ in range(trials):
            runs = trajectories(make_records(self._forgetful_runs(random)))
            truths = [
                (estimate(runs, score("a", "learned")), before),
                (estimate(runs, partial(metrics.change_since_learned, task="a")), after - before),
                (estimate(runs, partial(metrics.log_perplexity_ratio, text="prose")), 0.3),
            ]
            hits.append([found.low <= truth <= found.high for found, truth in truths])
        return np.mean(hits, axis=0)

    def false_alarms(self, trials, seed=0):
        """How often any of four equal methods is said to differ from another."""
        random, alarms = np.random.default_rng(seed), 0
        for _ in range(trials):
            scored = self.sampler(random)
            runs = [
                make_run(method, [{"a": scored(self.skill)}], seed=number)
                for method in "wxyz"
                for number in range(self.seeds)
            ]
            verdicts = {found.verdict for found in compare(Study(make_records(runs)))}
            alarms += verdicts != {"not detectable"}
        return alarms / trials

    def _forgetful_runs(self, random):
        scored, tokens = self.sampler(random), np.full(16, 100)
        loss, damage = random.normal(4, 0.3, 16), random.normal(0.3, 0.1, 16)
        runs = []
        for seed in range(self.seeds):
            first, later = scored(self.skill), scored(self.skill - 0.2)
            run = make_run("m", [{"a": first}, {"a": later, "b": later}], seed=seed)
            final = loss + damage + random.normal(0, self.seed_spread / 2)
            run.initial.windows["prose"] = Windows(-loss * tokens, tokens)
            run.stages[-1].windows["prose"] = Windows(-final * tokens, tokens)
            runs.append(run)
        return runs


def detections(fall, trials, shared=0.0, seeds=3, rows=1000, changing=0.1):
    """How often `these_runs` finds a change, when a share of the rows changes in each seed.

    Args:
        fall: How much more likely a row is to be lost than gained.
        shared: The chance that a row does the same in every seed.
    """
    random, found = np.random.default_rng(0), 0
    lost, gained = (changing + fall) / 2, (changing - fall) / 2
    for _ in range(trials):
        common, is_shared, runs = random.random(rows), random.random(rows) < shared, []
        for seed in range(seeds):
            draw = np.where(is_shared, common, random.random(rows))
            before, after = draw < 1 - gained, draw >= lost
            runs.append(two_tasks("m", answers(before), answers(after), seed=seed))
        [test] = [c for c in compare(Study(make_records(runs))) if c.measure == "backward_transfer"]
        found += test.these_runs.verdict in (["lower"] if fall else ["lower", "higher"])
    return found / trials
