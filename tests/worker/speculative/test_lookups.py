"""What the proposers that copy from a text guess."""

import random

from kvmesh.cluster.cache.hashing import TOKEN_BYTES, PrefixHashes, pack_tokens
from kvmesh.cluster.protocol.request import GenerateRequest, SamplingParams
from kvmesh.worker.scheduler.sequence import BatchSeq
from kvmesh.worker.speculative.copying import longest_match
from kvmesh.worker.speculative.ngram import Ngram
from kvmesh.worker.speculative.prediction import Prediction
from kvmesh.worker.speculative.suffix import Suffix

OURS, THEIRS = b"a" * 16, b"b" * 16


def sequence(prompt, reply=(), root=OURS, prediction=()):
    made = GenerateRequest("", [*prompt], SamplingParams(999), prediction=[*prediction])
    return BatchSeq(0, made, 0, None, PrefixHashes(root, [*prompt, *reply], 16), 999, 0, [*reply])


def guesses(proposer, seq, reply, most=3):
    """The guess after each of the reply's tokens."""
    guesser, found = proposer.guesser(seq), []
    for token in reply:
        seq.out.append(token)
        seq.hash_output()
        found.append((guess := guesser(most)) and guess.tokens)
    return found


def next_after(proposer, tokens, root=OURS):
    return guesses(proposer, sequence(tokens[:-1], root=root), tokens[-1:])[0]


def test_the_longest_match_is_that_of_a_search_token_by_token():
    # These tokens' bytes also match across their edges.
    rng, tokens = random.Random(0), [0, 1, 256, 257, 65536, 2**24]
    for _ in range(500):
        source, text = (
            rng.choices(tokens[: rng.randint(1, 6)], k=rng.randint(1, 30)) for _ in "ab"
        )
        matches = {
            end: max(
                n
                for n in range(min(end, len(text)) + 1)
                if source[end - n : end] == text[len(text) - n :]
            )
            for end in range(1, len(source) + 1)
        }
        best = [end for end, length in matches.items() if length == max(matches.values()) > 0]
        packed = pack_tokens(source), pack_tokens(text)
        for latest in (True, False):
            place = longest_match(*packed, 0, len(packed[0]), latest)
            if not best:
                assert place is None
            else:
                end = best[-latest]
                assert (place.at, place.matched) == (end * TOKEN_BYTES, matches[end])


def test_ngram_prefers_a_longer_match_to_a_later_one_and_repeats_a_loop():
    assert next_after(Ngram(), [1, 2, 3, 4, 5, 6, 9, 3, 7, 8, 1, 2, 3]) == [4, 5, 6]
    assert next_after(Ngram(), [9, 1, 2, 1, 2]) == [1, 2, 1]
    assert next_after(Ngram(), [1, 2, 3]) is None


def test_after_an_edit_a_copy_goes_on_where_it_left_off():
    file = [*range(100, 120), 7, *range(120, 130), *range(200, 290), 7, 55, 56]
    found = guesses(Ngram(), sequence(file), [*range(100, 119), 999, 7])
    assert found[-3:] == [[119, 7, 120], None, [120, 121, 122]]


def test_a_prediction_is_followed_from_its_start_past_an_opening_and_a_change():
    seq = sequence([1, 2], prediction=range(10, 40))
    found = guesses(Prediction(), seq, [5, 10, 11, 99, 13, 30])
    assert [each[0] for each in found] == [10, 11, 12, 10, 14, 31]
    assert Prediction().guesser(sequence([1, 2])) is None


def test_suffix_drafts_from_earlier_prompts_and_replies_of_the_same_key_alone():
    suffix = Suffix(2**10)
    suffix.ended(sequence(range(100, 150), range(200, 250)))
    assert next_after(suffix, [1, 110, 111]) == [112, 113, 114]
    assert next_after(suffix, [1, 210, 211]) == [212, 213, 214]
    assert next_after(suffix, [1, 210, 211], THEIRS) is None
    assert next_after(suffix, [1, 210, 211], OURS[:8] + THEIRS[8:]) is None  # the same slots


def test_suffix_prefers_the_longer_context_to_the_later_text():
    suffix = Suffix(2**12)
    suffix.ended(sequence(range(100, 140), [1, 2, 3]))
    suffix.ended(sequence([138, 139], [7, 8, 9]))
    assert next_after(suffix, [*range(130, 140)]) == [1, 2, 3]
    assert next_after(suffix, [5, 138, 139]) == [7, 8, 9]


def test_a_clear_takes_a_keys_texts_even_from_a_sequence_that_is_copying_them():
    suffix, copying = Suffix(2**10), sequence(range(100, 120))
    for root in (OURS, THEIRS):
        suffix.ended(sequence(range(100, 150), [1], root))
    guesser = suffix.guesser(copying)
    assert guesser(2).tokens == [120, 121]
    suffix.clear(OURS)
    assert guesser(2) is None
    copying.out, copying.cleared = [*range(120, 150)], True
    suffix.ended(copying)
    assert next_after(suffix, [110, 111]) is None
    assert next_after(suffix, [110, 111], THEIRS) == [112, 113, 114]
    suffix.clear(b"")
    assert next_after(suffix, [110, 111], THEIRS) is None


def test_suffix_keeps_the_latest_texts_within_its_bound_however_many_have_come():
    suffix = Suffix(2**12)
    suffix._end = 2**32 - 20_000  # where the table's numbers wrap
    for first in range(0, 30_000, 300):
        suffix.ended(sequence(range(first, first + 200), range(first + 200, first + 300)))
        assert sum(len(kept.tokens) for kept in suffix._texts) <= 2**12 * TOKEN_BYTES
        assert next_after(suffix, [*range(first, first + 40)])[0] == first + 40
    assert next_after(suffix, [*range(40)]) is None
    suffix.ended(sequence(range(10**5), [1]))
    assert next_after(suffix, [*range(99_000, 99_040)])[0] == 99_040
