"""A page pool with a host tier, against a model that keeps plain lists; and the prefix index."""

import math

from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from common.kv.groups import Group, PoolShape, fit_pools, in_tokens
from common.kv.pool import PagePool, Reuse
from common.kv.prefix_index import PrefixIndex, root_key, spell
from common.kv.retention import USUAL, Keep

ROOT, DEVICE_PAGES, HOST_PAGES = root_key("", ""), 4, 3
texts, keeps = st.integers(0, 11), st.sampled_from([USUAL, USUAL, Keep(0), Keep(80), Keep(80, 2.5), Keep(10, 1.25)])


class Caching(RuleBasedStateMachine):
    """Each page holds one text."""

    def __init__(self):
        super().__init__()
        self.pool = PagePool(PoolShape(Group([0]), DEVICE_PAGES, 1, 1, HOST_PAGES), Reuse(clock=lambda: self.time))
        self.time, self.memory, self.holds = 0, {}, []
        self.idle, self.on_host, self.keeps, self.expiries = [], [], {}, {}  # of texts; least recently used first

    def expire(self):
        for text in sorted(self.expiries, key=self.expiries.get):
            if self.expiries[text] <= self.time:
                del self.expiries[text]
                tier = self.idle if text in self.idle else self.on_host
                self.keeps[text] = USUAL
                tier.append(tier.pop(tier.index(text)))

    def make_room(self, pinned_on_host):
        def priority(text):
            return self.keeps[text].priority

        def drop(text):
            del self.keeps[text]
            self.expiries.pop(text, None)

        if len(self.idle) + len({text for text, _ in self.holds}) == DEVICE_PAGES:
            self.idle.remove(victim := min(self.idle, key=priority))
            self.on_host += [victim] if priority(victim) >= 30 else drop(victim) or []
            if len(self.on_host) + pinned_on_host > HOST_PAGES:
                self.on_host.remove(worst := min(self.on_host, key=priority))
                drop(worst)

    @precondition(lambda self: self.pool.available)
    @rule(text=texts, keep=keeps)
    def use(self, text, keep):
        self.time += 1
        self.expire()
        shared, page = self.pool.index.closest(ROOT, spell([text]))
        assert bool(shared) == (text in self.keeps)
        self.pool.share([page] if shared else [])
        self.expiries.pop(text, None)
        if text in self.idle:
            self.idle.remove(text)
        elif text in self.on_host:
            self.on_host.remove(text)
            self.make_room(pinned_on_host=1)
            page = self.pool.onboard(page)
        elif not shared:
            self.make_room(pinned_on_host=0)
            page = self.pool.take()
        while self.pool.copies:
            target, source = self.pool.copies.pop(0)
            self.memory[target] = self.memory[source]
        if not shared:
            self.memory[page] = text
        self.pool.offer(ROOT, spell([text]), page, keep)
        self.keeps[text] = keep.raised_by(self.keeps.get(text, keep))
        self.holds.append((text, page))

    @precondition(lambda self: self.holds)
    @rule(choice=st.integers(0, 9))
    def let_go(self, choice):
        self.time += 0.01
        text, page = self.holds.pop(choice % len(self.holds))
        self.pool.release([page])
        if (text, page) not in self.holds:
            self.idle.append(text)
            if self.keeps[text].seconds < math.inf:
                self.expiries[text] = self.time + self.keeps[text].seconds

    @invariant()
    def each_text_is_where_the_model_has_it(self):
        assert self.pool.available == DEVICE_PAGES - len(set(self.holds))
        assert all(self.memory[page] == text for text, page in self.holds)
        for text in self.keeps:
            _, page = self.pool.index.closest(ROOT, spell([text]))
            assert (self.memory[page], self.pool.is_on_host(page)) == (text, text in self.on_host)


TestPagesGoByPriorityAndThenByAge = Caching.TestCase
Caching.TestCase.settings = settings(derandomize=True, deadline=None, max_examples=40, stateful_step_count=120)


@settings(derandomize=True, deadline=None)
@given(
    st.lists(st.lists(st.sampled_from([1, 2, 257, 1 << 16]), min_size=1, max_size=4), max_size=12, unique_by=tuple),
    st.lists(st.sampled_from([1, 2, 257]), max_size=4),
    st.integers(0, 3),
)
def test_the_longest_partial_match_is_found(cached, wanted, evicted):
    index = PrefixIndex()
    for page, tokens in enumerate(cached):
        index.add(ROOT, spell(tokens), page)
    for page in range(evicted):
        index.discard(page)
    shared = [size for tokens in cached[evicted:] for size in range(len(wanted) + 1) if tokens[:size] == wanted[:size]]
    count, page = index.closest(ROOT, spell(wanted))
    assert count == max(shared, default=0) and (not count or cached[page][:count] == wanted[:count])
    for other in root_key("salt", ""), root_key("", "other"), root_key("", "", secret=b"x"):
        assert index.closest(other, spell(wanted))[0] == 0


def test_memory_that_a_window_cannot_use_goes_to_the_other_layers():
    largest = [PoolShape(group, 1 << 18, 64, 256) for group in (Group([0]), Group([1, 2, 3], 128))]
    full, windowed = shapes = fit_pools(largest, slots=8, tokens=64_000)
    assert windowed.pages < 200 and full.pages > 3400 and windowed.longest > full.longest
    assert 63_900 < in_tokens(shapes, [full.pages, windowed.pages]) <= 64_000


def test_a_brief_high_priority_does_not_cut_a_lasting_one_short():
    assert Keep(80).raised_by(Keep(81, 0.001)) == Keep(81)
    assert USUAL.raised_by(Keep(81, 5)) == Keep(81, 5).raised_by(Keep(0)) == Keep(81, 5)
