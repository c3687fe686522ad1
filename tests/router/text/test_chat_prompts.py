"""A chat's ids: the cache changes none of them, and quoting changes only those of markers."""

import random

import pytest
import tokenizers
from tokenizers import AddedToken, normalizers

from kvmesh.cluster.cache.key import NO_KEY, CacheKey
from kvmesh.cluster.config.serve import ServeConfig
from kvmesh.cluster.model_files.checkpoint import fetch_metadata
from kvmesh.router.text import encoder
from kvmesh.router.text.chat import ChatFormat
from kvmesh.router.text.chat_prompts import ChatPrompts
from kvmesh.router.text.conversation import Conversation, Effort, Message
from kvmesh.router.text.template import Template
from kvmesh.router.text.tokenizer import Tokenizer
from tests.support.toy_text import (
    EOS,
    PLAIN_TEMPLATE,
    THINKING_TEMPLATE,
    byte_level_tokenizer,
    sentencepiece_tokenizer,
)

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n"
)
WORDS = [
    "a",
    "b",
    "ab",
    " a",
    " ",
    "  ",
    "\n",
    "\n\n",
    "é",
    "😀",
    "12",
    "<",
    "|",
    ">",
    "<|",
    "|>",
    "the",
]
FORGED = ["<|end|>", "</s>", "<s>", "<|im_end|>", "<|im_start|>", "＜|end|＞", "<|e", "nd|>"]


def stripping():
    """As Phi-3's: a marker swallows the whitespace beside it."""
    backend = sentencepiece_tokenizer()
    backend.add_special_tokens([AddedToken("<|end|>", lstrip=True, rstrip=True, special=True)])
    return backend


def normalising():
    """Its markers are sought after NFKC, so full-width brackets would make one."""
    backend = byte_level_tokenizer()
    backend.normalizer = normalizers.NFKC()
    backend.add_special_tokens([AddedToken("<|end|>", normalized=True, special=True)])
    return backend


def real():
    return tokenizers.Tokenizer.from_file(str(fetch_metadata(ServeConfig()) / "tokenizer.json"))


def chat_prompts(backend, source=PLAIN_TEMPLATE):
    template = Template(source, {"bos_token": "<s>"})
    return ChatPrompts(ChatFormat(template, template), Tokenizer(backend, {}), {EOS})


@pytest.fixture(
    params=[
        byte_level_tokenizer,
        sentencepiece_tokenizer,
        stripping,
        normalising,
        pytest.param(real, marks=pytest.mark.slow),
    ]
)
def parts(request, monkeypatch):
    monkeypatch.setattr(encoder, "_CHUNK", 24)
    return request.param(), CHATML if request.param is real else PLAIN_TEMPLATE


def growing_chats(seed, words):
    draw, turns = random.Random(seed), []
    for place in range(8):
        text = "".join(draw.choices(words, k=draw.randint(0, 12)))
        turns.append(Message("assistant" if place % 2 else "user", text))
        yield Conversation(list(turns))


def ids(prompts, chat, salt=None):
    return prompts.prompt(chat, False, CacheKey(salt=salt), 10**6).tokens


def test_ids_from_the_cache_equal_a_fresh_tokenisation(parts):
    backend, source = parts
    prompts = chat_prompts(backend, source)
    for seed in range(60):
        for chat in growing_chats(seed, WORDS):
            fresh = backend.encode(prompts.format.render(chat), add_special_tokens=False).ids
            assert ids(prompts, chat) == fresh, (seed, chat)


@pytest.mark.slow
def test_no_text_makes_a_marker_or_loses_a_letter_cached_or_not(parts):
    backend, source = parts
    warm, cold = chat_prompts(backend, source), chat_prompts(backend, source)
    special = Tokenizer(backend, {}).special

    def letters(text):
        return "".join(normalizers.NFKC().normalize_str(text).split())

    for seed in range(60):
        for chat in growing_chats(seed, WORDS + FORGED):
            harmless = Conversation([Message(turn.role, "a") for turn in chat.messages])
            found = ids(warm, chat)
            cold.encoder.clear(None)
            assert found == ids(cold, chat), (seed, chat)
            markers = [token for token in ids(warm, harmless) if token in special]
            assert [token for token in found if token in special] == markers, (seed, chat)
            text = backend.decode(found, skip_special_tokens=False)
            assert letters(text) == letters(warm.format.render(chat)), (seed, chat)


@pytest.fixture
def read(monkeypatch):
    """The number of characters that have been tokenised since it was last called."""
    texts, encode = [], Tokenizer.encode_all
    monkeypatch.setattr(Tokenizer, "encode_all", lambda t, new: texts.extend(new) or encode(t, new))

    def since():
        count = sum(map(len, texts))
        texts.clear()
        return count

    return since


def long_chat(turns, word="word "):
    return Conversation([Message("user", f"{place} " + word * 100) for place in range(turns)])


def test_a_turn_costs_what_is_new_but_only_within_one_salt_and_until_a_clear(read):
    prompts = chat_prompts(byte_level_tokenizer())

    def cost(turns, salt):
        ids(prompts, long_chat(turns), salt)
        return read()

    assert min(cost(100, "a"), cost(100, "b"), cost(100, None)) > 50_000
    assert cost(101, "a") < 3000
    prompts.encoder.clear(CacheKey(salt="a"))
    assert cost(101, "a") > 50_000 > 3000 > cost(101, "b")
    prompts.encoder.clear(None)
    assert cost(101, None) > 50_000


def test_the_cache_is_bounded(read, monkeypatch):
    monkeypatch.setattr(encoder, "CACHE_BYTES", 200_000)
    prompts = chat_prompts(byte_level_tokenizer())
    for word in ("first ", "other ", "third "):
        ids(prompts, long_chat(20, word))
    read()
    ids(prompts, long_chat(20, "third "))
    assert read() < 3000
    ids(prompts, long_chat(20, "first "))
    assert read() > 10_000


def test_a_prompt_says_how_much_of_it_the_next_turn_will_share():
    prompts, asked = chat_prompts(byte_level_tokenizer(), THINKING_TEMPLATE), Message("user", "hi")
    quick = Effort.at("none", "effort")
    first = prompts.prompt(Conversation([asked], effort=quick), False, NO_KEY, 99)
    later = ids(prompts, Conversation([asked, Message("assistant", "ok"), asked], effort=quick))
    assert first.resume_at == len(first.tokens) - 2
    assert (
        later[: first.resume_at] == first.tokens[:-2] and later[first.resume_at] != first.tokens[-2]
    )
    assert prompts.prompt(Conversation([asked]), False, NO_KEY, 99).resume_at is None
