"""LlamaIndex against one endpoint that has a chat model and an embedding model."""

import pytest
import yaml
from llama_index.core import Settings, VectorStoreIndex
from llama_index.core.schema import TextNode
from llama_index.embeddings.openai_like import OpenAILikeEmbedding
from llama_index.llms.openai_like import OpenAILike

from kvmesh.cluster.config.model import DEFAULT_MODEL
from tests.support.sentences import save_embedder
from tests.support.server import running_server, wait_until

pytestmark = pytest.mark.slow

FACTS = [
    "Bananas ripen faster inside paper bags.",
    "The lighthouse on Skerry Point was built in 1874.",
    "Most violins have four strings.",
]


@pytest.mark.full
def test_an_index_is_built_and_queried(tmp_path):
    embedder = save_embedder(tmp_path / "embedder", "mean")
    models = [
        {"model": DEFAULT_MODEL},
        {"model": str(tmp_path / "embedder"), "served_model_name": "e"},
    ]
    (tmp_path / "config.yaml").write_text(
        yaml.safe_dump({"models": models, "kv_cache_tokens": 2048})
    )
    with running_server("--config", tmp_path / "config.yaml") as server:
        wait_until(lambda: len(server.groups("ready")) == 2)
        where = {"api_base": f"{server.url}/v1", "api_key": "unused", "max_retries": 0}
        Settings.tokenizer = embedder.tokenizer.encode
        llm = OpenAILike(
            model=DEFAULT_MODEL,
            is_chat_model=True,
            context_window=2048,
            max_tokens=32,
            temperature=0,
            **where,
        )
        embedding = OpenAILikeEmbedding(model_name="e", **where)
        index = VectorStoreIndex([TextNode(text=fact) for fact in FACTS], embed_model=embedding)
        question = "When was the lighthouse on Skerry Point built?"
        answer = index.as_query_engine(llm=llm, similarity_top_k=3).query(question)
    expected = embedder.similarity(embedder.encode(question), embedder.encode(FACTS))[0].tolist()
    found = {source.text: source.score for source in answer.source_nodes}
    assert found == pytest.approx(dict(zip(FACTS, expected, strict=True)), abs=1e-3)
    assert "1874" in answer.response
