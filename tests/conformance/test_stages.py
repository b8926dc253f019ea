"""For a decoder, the suite names the stage that is wrong, and no other."""

import collections
import dataclasses
import itertools
import re

import pytest
import torch

from qsdk._conformance.cases import all_cases
from qsdk._conformance.checks import run_case
from qsdk._conformance.target import Target
from qsdk.backend import Cache, ComposedDecoder
from support import register
from wrong_methods import Misreading, Whole

CASES = [case for case in all_cases() if case.category == "steps" and not case.long]


class LeavesOutEpsilon(ComposedDecoder):
    def add_and_norm(self, x, update, post_norm, norm):
        return super().add_and_norm(x, update, post_norm, norm and dataclasses.replace(norm, epsilon=1e-9))


class NormsHeadsWithNoOffset(ComposedDecoder):
    def rotate(self, step, *operands):
        norm = step.query_norm and dataclasses.replace(step.query_norm, offset=0.0)
        return super().rotate(dataclasses.replace(step, query_norm=norm), *operands)


class TurnsBackwards(ComposedDecoder):
    def rotate(self, step, queries, keys, angles):
        return super().rotate(step, queries, keys, angles * torch.tensor([[1.0], [-1.0]]))


class TurnsOnlyTheQueriesBackwards(ComposedDecoder):
    def rotate(self, step, queries, keys, angles):
        backwards = super().rotate(step, queries, keys, angles * torch.tensor([[1.0], [-1.0]]))
        return backwards[0], *super().rotate(step, queries, keys, angles)[1:]


class WithCache(ComposedDecoder):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.caches = [self.cache(own.step, own.dtype, own.most_blocks) for own in self.caches]


class SwapsKeysAndValuesOfOneToken(WithCache):
    class cache(Cache):
        def write(self, keys, values, batch):
            super().write(*((values, keys) if len(keys) < 16 else (keys, values)), batch)


class ScalesScoresTwice(WithCache):
    class cache(Cache):
        def attend(self, queries, batch):
            return super().attend(queries * self.step.scale, batch)


class AlwaysNormalizesTheShares(Misreading):
    def changed(self, step):
        routing = getattr(step, "routing", None)
        return dataclasses.replace(step, routing=dataclasses.replace(routing, normalized=True)) if routing else step


class ClampsNothing(ComposedDecoder):
    def gate(self, gate, g, up):
        return super().gate(dataclasses.replace(gate, limit=1e9), g, up)


class ForgetsAProjectionsScale(ComposedDecoder):
    def _project(self, x, projection, chosen=None):
        return self._normed(self._multiply(x, projection, chosen), projection.norm)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("cls", "stage", "among"),
    [
        (LeavesOutEpsilon, "norm", ""),
        (NormsHeadsWithNoOffset, "norm", "head-norms"),
        (TurnsBackwards, "rotation", "attention/|decoder/"),
        (TurnsOnlyTheQueriesBackwards, "rotation", "attention/|decoder/"),
        (SwapsKeysAndValuesOfOneToken, "cache write", "attention/|write_cache/|decoder/"),
        (ScalesScoresTwice, "scores", "attend|attention/|decoder/"),
        (AlwaysNormalizesTheShares, "routing", "unnormalized"),
        (ClampsNothing, "gate", "clamped"),
        (ForgetsAProjectionsScale, "projection", "scaled"),
    ],
)
def test_the_wrong_stage_is_named(cls, stage, among):
    register("candidate", type("Candidate", (Whole,), {"bind_decoder": lambda self, *arguments: cls(*arguments)})())
    target, cases = Target("candidate"), [case for case in CASES if re.search(among, case.id)]
    results = (run_case(case, target) for case in sorted(cases, key=lambda case: cases.index(case) % 37))
    failures = list(itertools.islice((result for result in results if result.status == "failed"), 16))
    named = collections.Counter(re.findall("first wrong stage: ([^,\n]*)", "\n".join(own.message for own in failures)))
    assert list(named) == [stage] and named[stage] >= 0.75 * len(failures)
