"""A model that has symbols in place of tensors, and what it must answer.

The symbol of a position is a hash of the cache key and all tokens up to it. So a step that reads
the right symbols has the right keys, values and states, whatever path they took through the cache.
"""

import random

from kvmesh.cluster.protocol.request import TokenScore

BLOCK = 16
VOCABULARY = 50


def text(seed, length):
    """Texts of different seeds differ from their first token on."""
    return [seed + 50, *random.Random(seed).choices(range(50), k=length - 1)]


def symbols(key, tokens):
    chain = [hash(tuple(key.root_bytes()))]
    for token in tokens:
        chain.append(hash((chain[-1], token)))
    return chain[1:]


def expected_output(request, choice):
    symbol, tokens = symbols(request.cache_key, request.prompt)[-1], []
    for _ in range(request.sampling.max_tokens):
        tokens.append((symbol + choice) % VOCABULARY)
        if tokens[-1] in request.sampling.stop_token_ids:
            break
        symbol = hash((symbol, tokens[-1]))
    return tokens


def expected_scores(request):
    known = symbols(request.cache_key, request.prompt)
    return [score(*pair) for pair in zip(known, request.prompt[1:], strict=False)]


def score(symbol, token):
    return TokenScore(-float(hash((symbol, token)) % 1000))
