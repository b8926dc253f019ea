"""Measures the conformance suite: makes small changes to the kernels, and shows those that no case notices.

    python ci/mutation/run.py cpu       the C++, as built for this processor
    python ci/mutation/run.py cuda      the Triton kernels, in emulation

One run of the suite finds which cases reach each change. Then each change is turned on alone, in a process of its
own, for those cases. It is caught if one fails, crashes or hangs. The working tree is never changed.
"""

import argparse
import json
import os
import random
import shutil
import signal
import sys
import tempfile
import traceback
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

os.environ["OMP_WAIT_POLICY"] = "passive"  # the processes share the cores; torch reads this when it is imported

from sites import Site, Switches

from qsdk._conformance.case import Case
from qsdk._conformance.cases import all_cases
from qsdk._conformance.checks import run_case
from qsdk._conformance.outcome import FAILED
from qsdk._conformance.target import Target

BACKENDS = Path(__file__).resolve().parents[2] / "backends" / "qsdk_backends"
HUNG_SECONDS = 120


def in_child(work: Callable[[], Any]) -> Any:
    """None if it died."""
    with tempfile.NamedTemporaryFile("r") as file:
        if not (child := os.fork()):
            try:
                Path(file.name).write_text(json.dumps(work()))
            except BaseException:
                traceback.print_exc()
            os._exit(0)  # the parent's clean-up is not the child's to do
        os.waitpid(child, 0)
        return json.loads(file.read() or "null")


class Trial:
    def __init__(self, backend: str, switches: Switches) -> None:
        self.target, self.switches = Target(backend, emulate=backend != "cpu"), switches

    def fails(self, case: Case) -> bool:
        signal.alarm(HUNG_SECONDS)
        return run_case(case, self.target).status == FAILED

    def reached_by(self, case: Case) -> list[int]:
        if self.fails(case):
            sys.exit(f"{case.id} fails with no change")
        return self.switches.take_reached()

    def first_failure(self, site: Site, cases: list[Case]) -> str:
        self.switches.turn_on(site.number)
        return next((case.id for case in cases if self.fails(case)), "")


def varied(cases: list[Case]) -> list[Case]:
    """One of each kind first, then a second of each, and so on."""
    counts: dict[object, int] = defaultdict(int)

    def rank(case: Case) -> int:
        counts[kind := (case.category, case.operator, case.data)] += 1
        return counts[kind]

    return sorted(cases, key=rank)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("backend", choices=("cpu", "cuda"))
    parser.add_argument("--count", type=int, default=150, help="how many changes to draw (default: 150)")
    parser.add_argument("--seed", type=int, default=0, help="which ones")
    parser.add_argument("--only", type=int, nargs="+", help="try only the changes with these numbers")
    parser.add_argument("-k", default="", help="only the cases whose ids contain this")
    parser.add_argument("--cases", type=int, help="at most this many cases in all, which can only lower the score")
    parser.add_argument("--tries", type=int, help="at most this many for each change, likewise")
    parser.add_argument("-j", type=int, default=os.cpu_count(), help="processes")
    options = parser.parse_args()
    cases = [case for case in all_cases(random_count=100) if options.k in case.id]
    cases = [case for case in cases if options.backend == "cpu" or not case.long]
    random.Random(0).shuffle(cases)
    cases = varied(cases)[: options.cases]

    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(options.j) as pool:
        copy = shutil.copytree(BACKENDS, Path(scratch, BACKENDS.name), ignore=shutil.ignore_patterns("__pycache__"))
        sys.path.insert(0, scratch)
        mutate = __import__("cpp_sites" if options.backend == "cpu" else "triton_sites").mutate
        sites, switches = mutate(copy, options.count, random.Random(options.seed))
        sites = [site for site in sites if not options.only or site.number in options.only]
        trial, reaching = Trial(options.backend, switches), defaultdict(set)
        print(f"{len(sites)} changes and {len(cases)} cases, on {trial.target.description}", flush=True)
        shares = [cases[start :: options.j] for start in range(options.j)]
        covered = pool.map(lambda share: in_child(lambda: list(map(trial.reached_by, share))), shares)
        for share, reached in zip(shares, covered, strict=True):
            for case, numbers in zip(share, reached or sys.exit("the suite fails with no change"), strict=True):
                for number in numbers:
                    reaching[number].add(case)

        def verdict(site: Site) -> str:
            own = varied([case for case in cases if case in reaching[site.number]])[: options.tries]
            failure = in_child(lambda: trial.first_failure(site, own))
            if failure == "":
                return f"MISSED by {len(own)} cases" if own else "MISSED, as no case reaches it"
            return f"caught by {failure or 'a crash or a hang'}"

        caught = 0
        for site, said in zip(sites, pool.map(verdict, sites), strict=True):
            print(f"{site.number} {site.file}:{site.line}: {said}\n    {site.change}", flush=True)
            caught += said.startswith("caught")
    print(f"caught {caught} of {len(sites)}")


if __name__ == "__main__":
    main()
