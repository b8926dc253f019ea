"""The passes in which a case's sequences are read. A token is its row of x."""

import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from qsdk._conformance.blocks import Layout
from qsdk._spec.decoder import MOST_PENDING, NO_SLOT, Batch, Carry, Span

Plan = Sequence[dict[int, int]]  # for each pass, how many more tokens each of its sequences takes
Pass = tuple[Batch, list[int]]  # with the row of x for each result that it wants, or WRONG_GUESS
WRONG_GUESS = -1


@dataclass
class _Progress:
    done: int = 0  # tokens
    settled: int = 0  # those that its recurrent state has taken in
    source: int = NO_SLOT


@dataclass(frozen=True)
class Passes:
    layout: Layout
    length: int  # rows of x for each sequence
    counts: Sequence[int]  # how many of those each takes
    is_long: Callable[[int], bool]

    def _span(self, sequence: int, tokens: Sequence[int], done: int, wanted: int, carry: Carry) -> Span:
        span = self.layout.span(sequence, tokens, self.layout.starts[sequence] + done, wanted, self.is_long(sequence))
        return span._replace(carry=carry)

    def planned(self, plan: Plan = (), wants_all: bool = True) -> Iterator[Pass]:
        """By default it is one pass."""
        done = [0] * len(self.counts)
        for counts in plan or [dict(enumerate(self.counts))]:
            spans, rows = [], list[int]()
            for sequence, count in counts.items():
                first, slot = sequence * self.length + done[sequence], self.layout.slots_of[sequence][0]
                tokens, wanted = range(first, first + count), count if wants_all else min(count, (sequence + 1) % 3)
                carry = Carry(slot if done[sequence] else NO_SLOT, slot)
                spans.append(self._span(sequence, tokens, done[sequence], wanted, carry))
                rows += tokens[count - wanted :]
                done[sequence] += count
            if (fork := self.layout.fork) and not plan:
                whole = spans[0]
                tail = whole.tokens[fork:]
                forked = self.layout.span(len(self.counts), tail, whole.start + fork, len(tail), whole.long)
                spans, rows = [forked._replace(carry=whole.carry), *spans], [*tail, *rows]
            yield Batch(spans), rows

    def decoys(self) -> Iterator[Pass]:
        """The default pass, with other tokens in its blocks, and its spans the other way round."""
        ((batch, _),), last = self.planned(), len(self.counts) * self.length - 1
        spans = [span._replace(tokens=[last - token for token in span.tokens]) for span in reversed(batch.spans)]
        yield Batch(spans), [WRONG_GUESS] * batch.wanted_count

    def as_prompts(self) -> Iterator[Pass]:
        """Two tokens at a time. Only a sequence's last is wanted, so nothing need wait for the passes before that."""
        firsts = range(0, max(self.counts), 2)
        plan = [{s: min(2, count - first) for s, count in enumerate(self.counts) if count > first} for first in firsts]
        lasts = {sequence * self.length + count - 1 for sequence, count in enumerate(self.counts)}
        for batch, _ in self.planned(plan):
            spans = [span._replace(wanted=int(span.tokens[-1] in lasts)) for span in batch.spans]
            yield Batch(spans), [span.tokens[-1] for span in spans if span.wanted]

    def in_chunks(self, pick: random.Random) -> Iterator[Pass]:
        left, plan = dict(enumerate(self.counts)), []
        while left:
            chosen = pick.sample(list(left), pick.randint(1, len(left)))
            plan.append({sequence: min(left[sequence], pick.choice((1, 2, 3, 5, 9, 19))) for sequence in chosen})
            left = {sequence: rest for sequence, count in left.items() if (rest := count - plan[-1].get(sequence, 0))}
        return self.planned(plan)

    def with_guesses(self, pick: random.Random) -> Iterator[Pass]:
        """Some tokens are left pending, of which the last may be wrong. Now and then it goes back to a snapshot."""
        progress = {sequence: _Progress() for sequence in range(len(self.counts))}
        while progress:
            chosen = pick.sample(list(progress), pick.randint(1, len(progress)))
            spans, rows = zip(*(self._guessing(sequence, progress[sequence], pick) for sequence in chosen), strict=True)
            yield Batch(spans), [row for own in rows for row in own]
            progress = {sequence: own for sequence, own in progress.items() if own.done < self.counts[sequence]}

    def _guessing(self, sequence: int, progress: _Progress, pick: random.Random) -> tuple[Span, list[int]]:
        done, replayed = progress.done, progress.done - progress.settled
        count = min(self.counts[sequence] - done, pick.choice((1, 1, 2, 4, 16, 40)))
        pending = min(pick.choice((0, count - 1, count - 1, replayed + count)), MOST_PENDING)
        right = count - pick.randint(0, min(pending, count - 1))
        rows = range(sequence * self.length + done, sequence * self.length + done + right)
        tokens = [*rows, *(pick.randrange(self.length) for _ in range(count - right))]

        target, *others = self.layout.slots_of[sequence]
        snapshots = (
            ((at := pick.randrange(right), others[others[0] == progress.source]),) if pick.random() < 0.4 else ()
        )
        span = self._span(sequence, tokens, done, count, Carry(progress.source, target, replayed, pending, snapshots))
        progress.done, progress.settled, progress.source = done + right, done + count - pending, target
        if snapshots:
            progress.done = progress.settled = done + at + 1
            progress.source = snapshots[0][1]
        return span, [*rows, *[WRONG_GUESS] * (count - right)]
