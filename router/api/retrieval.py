"""OpenAI's /v1/embeddings and Cohere's /v1/rerank."""

import base64
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from msgspec import UNSET, Struct, UnsetType
from pydantic import Field

from kvmesh.router.api.openai.common import PromptTokensDetails
from kvmesh.router.http import limits
from kvmesh.router.http.body import Body, items
from kvmesh.router.pipeline.fields import TokenIds
from kvmesh.router.pipeline.prompts import indexed
from kvmesh.router.pipeline.retrieval import Retrieval
from kvmesh.router.pipeline.retrieval_prompts import Inputs, RetrievalFields
from kvmesh.router.pipeline.run import Progress, Run


class RetrievalUsage(Struct):
    prompt_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptTokensDetails

    @classmethod
    def of(cls, run: Run) -> "RetrievalUsage":
        return cls(run.usage.prompt, run.usage.prompt, PromptTokensDetails(run.usage.cached))


class Embedding(Struct, tag_field="object", tag="embedding"):
    index: int
    embedding: list[float] | str


class Embeddings(Struct, tag_field="object", tag="list"):
    model: str
    system_fingerprint: str
    data: list[Embedding]
    usage: RetrievalUsage


class EmbeddingsRequest(RetrievalFields):
    unsupported: ClassVar[Mapping[str, tuple[object, ...]]] = {
        "messages": (),
        "normalize": (),
        "use_activation": (),
        "add_special_tokens": (True,),
        "embed_dtype": ("float32",),
    }

    input: (
        str
        | TokenIds
        | Annotated[list[str], items(limits.INPUTS)]
        | Annotated[list[TokenIds], items(limits.INPUTS)]
    )
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = Field(None, ge=1)
    input_type: str | None = Field(None, description="A prompt of the checkpoint, such as query.")

    def inputs(self) -> Inputs:
        several = isinstance(self.input, list) and any(type(e) is not int for e in self.input[:1])
        texts: list[Any] = [*self.input] if several else [self.input]
        return Inputs(
            self, [*zip(indexed("input", len(texts)), texts, strict=True)], self.input_type
        )

    def reply(self, model: Retrieval, run: Run, outputs: list[Progress]) -> Embeddings:
        data = []
        for index, prompt in enumerate(run.prompts):
            vector = model.vector(prompt, self.dimensions).astype("<f4")
            packed = self.encoding_format == "base64"
            data.append(
                Embedding(
                    index, base64.b64encode(vector.data).decode() if packed else vector.tolist()
                )
            )
        return Embeddings(run.model_name, run.system_fingerprint, data, RetrievalUsage.of(run))


class Document(Body):
    text: str


class Ranked(Struct):
    index: int
    relevance_score: float
    document: dict[str, str] | UnsetType = UNSET


class Ranking(Struct):
    id: str
    model: str
    system_fingerprint: str
    results: list[Ranked]
    usage: RetrievalUsage


class RerankRequest(RetrievalFields):
    unsupported: ClassVar[Mapping[str, tuple[object, ...]]] = {
        "rank_fields": ([], ["text"]),
        "max_chunks_per_doc": (1,),
    }

    query: str = Field(min_length=1)
    documents: Annotated[list[str | Document], items(limits.INPUTS, 1)]
    top_n: int | None = Field(None, ge=0, description="0 is all.")
    return_documents: bool = True
    max_tokens_per_doc: int | None = Field(None, ge=1)

    def texts(self) -> list[str]:
        return [each if isinstance(each, str) else each.text for each in self.documents]

    def inputs(self) -> Inputs:
        texts = [(f"documents[{n}]", text) for n, text in enumerate(self.texts())]
        return Inputs(self, texts, query=self.query, text_tokens=self.max_tokens_per_doc)

    def reply(self, model: Retrieval, run: Run, outputs: list[Progress]) -> Ranking:
        scores, texts = (
            model.relevance(run.prompts, [each.scores for each in outputs]),
            self.texts(),
        )
        best = sorted(range(len(texts)), key=lambda index: -scores[index])[: self.top_n or None]
        results = [
            Ranked(n, scores[n], {"text": texts[n]} if self.return_documents else UNSET)
            for n in best
        ]
        name = f"rerank-{run.plan.requests[0].request_id}"
        return Ranking(
            name, run.model_name, run.system_fingerprint, results, RetrievalUsage.of(run)
        )
