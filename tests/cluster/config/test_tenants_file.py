from hashlib import sha256

import pytest

from kvmesh.cluster.config.tenants import key_digest, read_tenants
from kvmesh.cluster.errors import StartupError

CLEAN = f"""\
- name: Équipe 7
  api_keys: [first, "sha256:{sha256(b"second").hexdigest().upper()}"]
  weight: 2.5
  tokens_per_minute: 1000
- name: 2024
  api_keys: 0123
"""


def read(tmp_path, content, *taken):
    (file := tmp_path / "tenants.yaml").write_bytes(content)
    return read_tenants(file, [key_digest(key) for key in taken])


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode(),
        CLEAN.replace("\n", " \r\n").encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        f"# teams\n---\n{CLEAN.replace('api_keys', 'api-keys')}  requests_per_minute:".encode(),
    ],
)
def test_a_file_as_editors_save_it(tmp_path, content):
    first, second = read(tmp_path, content)
    assert (first.name, first.weight, first.tokens_per_minute) == ("Équipe 7", 2.5, 1000)
    assert first.api_keys == (key_digest("first"), key_digest("second"))
    assert (second.name, second.api_keys, second.weight) == ("2024", (key_digest("0123"),), 1)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("", "is empty"),
        ("# nobody", "expected a list"),
        ("a: {api_keys: [sesame]}", "expected a list"),
        ("- {name: a, api_keys: [sesame", "line 1: not valid YAML"),
        ("- {name: a}", "entry 1: api_keys: Field required"),
        ("- {name: a, api_keys: [k], sesame: 1}", "none of name, api_keys, weight"),
        ("- {name: a, api_keys: [k], weight: 0}", "weight: Input should be greater"),
        ("- {name: a, api_keys: [k], tokens_per_minute: -1}", "tokens_per_minute"),
        ("- {name: a, api_keys: ['']}", "api_keys: is empty"),
        ("- {name: a, api_keys: [sesameé]}", "printable ASCII"),
        ("- {name: a, api_keys: ['sha256:sesame']}", "64 hex digits"),
        (f"- {{name: a, api_keys: ['{key_digest('')}']}}", "digest of an empty key"),
        ('- {name: "a\\nb", api_keys: [k]}', "name: "),
        ("- {name: a, api_keys: [k]}\n- {name: a, api_keys: [l]}", "two tenants are named 'a'"),
        (
            "- {name: a, api_keys: sesame}\n- {name: b, api_keys: sesame}",
            "'b' shares a key with 'a'",
        ),
        ("- {name: a, api_keys: [admin]}", "shares a key with the server's"),
    ],
)
def test_a_bad_file_is_refused_with_the_cause_and_no_key(tmp_path, content, words):
    with pytest.raises(StartupError, match=words) as refusal:
        read(tmp_path, content.encode(), "admin")
    assert "tenants.yaml" in str(refusal.value) and "sesame" not in str(refusal.value)
