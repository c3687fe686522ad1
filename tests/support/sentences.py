"""Tiny checkpoints as sentence-transformers saves them."""

import shutil

from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Normalize, Pooling, Transformer

from tests.support.checkpoints import tiny_checkpoint

INSTRUCTION = "Instruct: given a question about the old town, find the passage that answers it.\n"
PAIR_TEMPLATE = (
    "{% for role in ['system', 'query', 'document'] %}<|im_start|>{{ role }}\n"
    "{{ messages | selectattr('role', 'eq', role) | map(attribute='content') | first }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}Relevant:{% endif %}"
)
TEXT_ONLY = {"text": {"method": "forward", "method_output_name": "last_hidden_state"}}


def save_embedder(
    folder, mode="lasttoken", family="qwen3", templated=False, normalized=True, **pooling
):
    inputs = (
        {}
        if templated
        else {"modality_config": TEXT_ONLY, "module_output_name": "token_embeddings"}
    )
    body = Transformer(str(tiny_checkpoint(family)), **inputs)
    pools = Pooling(body.get_embedding_dimension(), mode, **pooling)
    modules = [body, pools, *[Normalize()] * normalized]
    SentenceTransformer(modules=modules, prompts={"query": INSTRUCTION}, device="cpu").save(
        str(folder), create_model_card=False
    )
    return SentenceTransformer(str(folder), device="cpu")


def save_reranker(folder, **options):
    base = shutil.copytree(tiny_checkpoint("qwen3"), folder.with_name("base"))
    (base / "chat_template.jinja").write_text(PAIR_TEMPLATE)
    prompts = {"prompts": {"search": INSTRUCTION}, "default_prompt_name": "search"}
    model = CrossEncoder(str(base), device="cpu", **prompts, **options)
    model[0].processing_kwargs = {"chat_template": {"add_generation_prompt": True}}
    model.save(str(folder), create_model_card=False)
    return CrossEncoder(str(folder), device="cpu")
