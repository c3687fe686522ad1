"""The traffic decides how much of the pool each kind of layer has."""

from msgspec.structs import replace

from kvmesh.worker.scheduler.limits import Limits
from tests.support.groups import request
from tests.support.symbolic import SymbolicGroup
from tests.support.symbols import BLOCK as B
from tests.support.symbols import expected_output, text


def pages(group, lane):
    return group.cache.device[lane].costs[lane] * sum(bool(s.device[lane]) for s in group.spans())


def share(group, lane):
    return pages(group, lane) / group.cache.device[lane].total


def fill(group):
    """So that from now on every new block evicts one."""
    group.run(*(request(text(900 + n, 3 * B)) for n in range(40)))
    assert group.counters.evictions


def test_long_chats_leave_their_windows_behind_and_all_hit():
    # A fifth of these tokens' windows would not fit, and the full lane alone takes 3/4 of the pool.
    group = SymbolicGroup("mixed", blocks=200)
    chats = [text(n, 45 * B + n) for n in range(6)]
    for turn in range(4):
        for n, prompt in enumerate(chats):
            (result,) = group.run(request(prompt, 40))
            assert len(prompt) - result.cached_tokens == (31 if turn else len(prompt))
            chats[n] = prompt + result.tokens + text(100 + turn, 30)
    assert share(group, 0) > 0.65
    group.audit_at_rest()


def test_the_shares_follow_a_change_of_traffic():
    group = SymbolicGroup("recurrent", blocks=100)
    group.run(*(request(text(n, 5), 2) for n in range(120)))
    assert share(group, 1) > 0.55
    group.run(*(request(text(200 + n, 60 * B), 2) for n in range(6)))
    assert share(group, 1) < 0.1
    group.audit_at_rest()


def test_a_second_question_about_a_document_hits_in_a_full_pool():
    group, document = SymbolicGroup("mixed", blocks=100), text(0, 40 * B)
    fill(group)
    cached = [group.run(request(document + text(n, 3 * B)))[0].cached_tokens for n in (1, 2)]
    assert cached == [0, len(document)]


def test_a_system_prompt_keeps_its_window_however_long_the_rest_is():
    group, system = SymbolicGroup("mixed", blocks=100), text(0, 6 * B + 5)
    fill(group)
    cached = [group.run(request(system + text(n, 40 * B)))[0].cached_tokens for n in range(1, 9)]
    assert cached[2:] == [len(system)] * 6


def test_a_chats_earlier_states_go_before_another_chats_latest():
    group = SymbolicGroup("recurrent", blocks=24)
    group.scheduler.limits = Limits(40 * B, 8, 64)
    idle, busy = text(0, 2 * B), text(1, 2 * B)
    group.run(request(idle))
    for turn in range(37):  # each ends with a whole block, whose state the next resumes from
        asked = replace(request(busy), resume_at=len(busy))
        assert group.run(asked)[0].tokens == expected_output(asked, 0)
        busy = busy + text(10 + turn, B)
    assert group.counters.evictions == 0  # which counts the full lane's
    assert group.run(request([*idle, 1]))[0].cached_tokens == len(idle)
