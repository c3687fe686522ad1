"""Real groups behind a gateway: nothing that one tenant sent is ever another's hit."""

import contextlib
import random
from collections import Counter, defaultdict

import httpx
import pytest

from tests.support.checkpoints import tiny_checkpoint
from tests.support.engine import B, tiny_config, tokens
from tests.support.gateway import StaticDirectory, eventually, running_gateway
from tests.support.groups import running_group
from tests.support.tenants import key_of, write_tenants

pytestmark = pytest.mark.slow

# Names and salts that would give equal keys if they were joined carelessly.
TENANTS = ["own", "a", "ab"]
SALTS = [None, "b", "a", "\x021:a--"]


def config_for(tmp_path, **settings):
    tenants = write_tenants(tmp_path / "tenants.yaml", a={}, ab={})
    return tiny_config(tenants=tenants, api_key="own-key", admin_key="admin-key", **settings)


def post(url, path, tenant, /, **body):
    return httpx.post(url + path, json=body, headers=key_of(tenant), timeout=120)


def complete(url, tenant, prompt, **fields):
    body = {"prompt": prompt, "max_tokens": 1, "temperature": 0, "ignore_eos": True} | fields
    return post(url, "/v1/completions", tenant, **body).raise_for_status().json()["usage"]


def shared(one, other):
    pairs = list(zip(one, other, strict=False))
    return next((at for at, (a, b) in enumerate(pairs) if a != b), len(pairs))


def cached(*args, **fields):
    return complete(*args, **fields)["prompt_tokens_details"]["cached_tokens"]


@pytest.mark.parametrize(("seed", "family"), [(0, "llama"), (1, "qwen3_next")])
def test_no_hit_crosses_tenants_in_any_tier_pull_or_restart(tmp_path, seed, family):
    chance, sent, found = random.Random(seed), defaultdict(list), Counter()
    config = config_for(tmp_path, family=family, kv_cache_tokens=16 * B, host_cache=2**18)

    def ask(url):
        tenant, salt = chance.choice(TENANTS), chance.choices(SALTS, [6, 1, 1, 1])[0]
        prompt = tokens(chance.randrange(3), 6 * B)[: chance.choice([3 * B, 5 * B + 3])]
        prompt += tokens(chance.randrange(99), chance.choice([1, 5]))
        own = max((shared(prompt, p) for p in sent[tenant, salt]), default=0)
        assert cached(url, tenant, prompt, cache_salt=salt) <= own
        sent[tenant, salt].append(prompt)

    for _ in range(2):
        with contextlib.ExitStack() as running:
            a, b = (
                running.enter_context(running_group(config.model_copy(update=disk), name))
                for name, disk in (("a", {"disk_cache": str(tmp_path / "disk")}), ("b", {}))
            )
            url = running.enter_context(running_gateway(config, directory := StaticDirectory([a])))
            for _ in range(50):
                ask(url)
            directory.add(b)  # which pulls what it lacks, as a group does that joins
            eventually(a.saved)
            b.warm_up(["a"])
            found["pulled"] += b.load().blocks.cached
            for _ in range(30):
                ask(url)
            for group in (a, b):
                found.update(group.load().counters.hit_tokens)
            a.drain()
    assert all(found[each] for each in ("device", "host", "disk", "pulled")), found


def test_a_cache_outlives_its_keys_and_a_clear_takes_one_tenants_from_every_tier(tmp_path):
    config, prompt = config_for(tmp_path, disk_cache=str(tmp_path / "disk")), tokens(0, 3 * B)
    askers = [(tenant, salt) for tenant in TENANTS for salt in (None, "s")]
    with running_group(config) as group, running_gateway(config, [group]) as url:
        assert {cached(url, tenant, prompt, cache_salt=salt) for tenant, salt in askers} == {0}
        eventually(group.saved)
        matches = post(url, "/admin/match", "admin", prompt=prompt, tenant="a").json()["matches"]
        assert matches[0]["matched_len"] == len(prompt)
        post(url, "/admin/cache/clear", "admin", tenant="a").raise_for_status()
        group.drain()
    write_tenants(tmp_path / "tenants.yaml", a={}, ab={"api_keys": ["new-key"]})
    with running_group(config) as group, running_gateway(config, [group]) as url:
        for tenant, salt in askers:
            hit = cached(url, tenant.replace("ab", "new"), prompt, cache_salt=salt)
            assert hit == (0 if tenant == "a" else len(prompt))


def test_no_draft_and_no_stored_response_crosses_tenants(tmp_path):
    settings = {"speculative_config": {"method": "suffix"}, "model": str(tiny_checkpoint())}
    config, prompt = config_for(tmp_path, **settings), tokens(0, B)
    with running_group(config) as group, running_gateway(config, [group]) as url:

        def accepted(tenant):
            usage = complete(url, tenant, prompt, max_tokens=40, temperature=1.5, seed=1)
            return usage["completion_tokens_details"]["accepted_prediction_tokens"]

        first, again, other = map(accepted, ("a", "a", "ab"))
        assert first == other == 0 < again

        made = post(url, "/v1/responses", "a", input="Hello", max_output_tokens=16).json()
        for tenant, statuses in (
            ("ab", [404, 400, 404]),
            ("own", [404, 400, 404]),
            ("a", [200] * 3),
        ):
            path, key = f"{url}/v1/responses/{made['id']}", key_of(tenant)
            later = {"input": "And?", "previous_response_id": made["id"], "max_output_tokens": 16}
            replies = [
                httpx.get(path, headers=key),
                post(url, "/v1/responses", tenant, **later),
                httpx.delete(path, headers=key),
            ]
            assert [reply.status_code for reply in replies] == statuses
