"""Turns a spec into requests for the groups, and into rules for reading their replies."""

import random
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from itertools import chain

from msgspec.structs import replace as amend

from kvmesh.cluster.config.serve import ServeConfig
from kvmesh.cluster.config.tenants import DEFAULT_TENANT, Tenant
from kvmesh.cluster.errors import RequestError
from kvmesh.cluster.model_files.adapter import Adapter
from kvmesh.cluster.protocol.request import GenerateRequest, Grammar, SamplingParams, Task
from kvmesh.router.backend import ModelLimits
from kvmesh.router.grammar.compiler import GrammarCompiler
from kvmesh.router.pipeline.calls import callable_tools, chat_constraint
from kvmesh.router.pipeline.constraints import Constraint
from kvmesh.router.pipeline.fields import GenerationFields
from kvmesh.router.pipeline.left_out import LeftOut
from kvmesh.router.pipeline.plan import RequestPlan
from kvmesh.router.pipeline.prompts import PromptBuilder, PromptLimit, check_ids, indexed
from kvmesh.router.pipeline.sampling import bad_words, sampling_params
from kvmesh.router.pipeline.scoring import check_logprobs, first_scored
from kvmesh.router.pipeline.spec import GenerationSpec
from kvmesh.router.text.conversation import Conversation
from kvmesh.router.text.folder import GenerationDefaults
from kvmesh.router.text.reply import ReplyRules

_BANNED = -100.0
_NO_HEAD = "This model has no output head, so it serves only /v1/embeddings and /v1/rerank."
_PREDICTED_PER_OUTPUT = 2  # a reply may skip parts of its prediction


class Planner:
    """Blocks while it tokenises and compiles, and may do so on several threads at once."""

    def __init__(
        self,
        builder: PromptBuilder,
        defaults: GenerationDefaults,
        grammars: GrammarCompiler,
        config: ServeConfig,
    ) -> None:
        self._builder = builder
        self._defaults = defaults
        self._grammars = grammars
        self._config = config
        self._seeds = random.SystemRandom() if config.seed is None else random.Random(config.seed)

    def plan(
        self,
        spec: GenerationSpec,
        limits: ModelLimits,
        request_id: str,
        adapter: Adapter | None = None,
        tenant: Tenant = DEFAULT_TENANT,
    ) -> RequestPlan:
        fields, source, left_out = spec.fields, spec.source, LeftOut()
        key, compile_ = fields.cache_key(tenant.cache_name), partial(self._compile, tenant.name)
        if not limits.generates:
            raise RequestError(_NO_HEAD, param="model", code="unsupported_model")
        check_logprobs(spec, self._config.max_logprobs)
        sampling = sampling_params(fields, self._defaults, limits.vocab_size)
        sampling = amend(
            sampling,
            bad_words=(*sampling.bad_words, *bad_words(fields, self._builder, limits.vocab_size)),
            logprobs=spec.logprobs,
            processed=self._config.logprobs_mode == "processed_logprobs",
            prompt_logprobs=spec.prompt_top,
        )
        rules = self._rules(fields, sampling)
        output = self._defaults.output_limit(spec.limit.tokens)
        room = PromptLimit.of(fields, limits.max_model_len, output)

        resume_at = None
        if isinstance(source, Conversation):
            chat = replace(source, shows_special_tokens=not fields.skip_special_tokens)
            made = self._builder.chat(chat, spec.add_special_tokens, key, room)
            prompts, resume_at = [made.tokens], made.resume_at
            rules = self._chat_rules(rules, chat, made.text, bool(spec.constraint), left_out)
            sampling = self._discourage_calls(sampling, chat, rules, limits.vocab_size)
            if self._builder.need_tokenizer(chat.param).ids > limits.vocab_size:
                check_ids(made.tokens, limits.vocab_size, chat.param)
        else:
            prompts, special = [], spec.add_special_tokens
            for each, param in zip(source, indexed("prompt", len(source)), strict=True):
                prompts.append(self._builder.completion(each, special, room, param))
                check_ids(prompts[-1], limits.vocab_size, param)
        firsts = first_scored(spec, prompts)
        budgets = [
            _output_budget(spec, output, len(each), room.context, name)
            for each, name in zip(
                prompts, indexed("the prompt", len(prompts), "prompt"), strict=True
            )
        ]

        if isinstance(source, Conversation):
            grammar = _chat_grammar(compile_, spec, source, rules, left_out)
            # A grammar has counted the reply's first space, so it must stay.
            rules = replace(rules, starts_text=not (grammar or source.continue_final_message))
        else:
            grammar = compile_(spec.constraint)
        rules = replace(rules, hidden=self._hidden(fields, rules, sampling))

        prediction = self._prediction(spec, budgets, limits, left_out)
        requests = []
        for place, (prompt, budget) in enumerate(zip(prompts, budgets, strict=True)):
            seed = self._seeds.getrandbits(64) if fields.seed is None else fields.seed % 2**64
            own = amend(
                sampling, max_tokens=budget, seed=seed, grammar=grammar, score_from=firsts[place]
            )
            name = f"{request_id}-{place}" if place else request_id
            requests.append(
                GenerateRequest(
                    name,
                    prompt,
                    own,
                    spec.n,
                    key.under(adapter.digest if adapter else None),
                    fields.priority,
                    firsts[place] - 1 or resume_at,
                    Task.GENERATE if budget else Task.SCORE,
                    prediction,
                    adapter=adapter,
                    weight=tenant.weight,
                )
            )
        return RequestPlan(requests, rules, left_out)

    def _prediction(
        self, spec: GenerationSpec, budgets: list[int], limits: ModelLimits, left_out: LeftOut
    ) -> list[int]:
        if not spec.prediction:
            return []
        tokenizer = self._builder.tokenizer
        if tokenizer is None or not limits.speculates or len(budgets) > 1:
            left_out.add("hint", "prediction")
            return []
        keep = min(_PREDICTED_PER_OUTPUT * budgets[0], limits.max_model_len)
        tokens = tokenizer.encode_part(spec.prediction, False, keep, "right")
        return [token for token in tokens if token < limits.vocab_size]

    def _rules(self, fields: GenerationFields, sampling: SamplingParams) -> ReplyRules:
        stops = tuple(dict.fromkeys(filter(None, fields.stop_strings())))
        if stops:
            self._builder.need_tokenizer("stop")
        return ReplyRules(
            stops=stops or tuple(filter(None, self._defaults.stop_strings)),
            include_stop=fields.keeps_stop,
            min_tokens=sampling.min_tokens,
            shows_reasoning=fields.include_reasoning,
        )

    def _chat_rules(
        self, rules: ReplyRules, chat: Conversation, prompt: str, bound: bool, left_out: LeftOut
    ) -> ReplyRules:
        """`bound` is whether a grammar decides the answer's text."""
        model = self._builder.need_chat(chat.param).format
        if chat.effort and not model.effort.heeds(chat.effort, model.thinking is not None):
            left_out.add("hint", chat.effort.param)
        thinking = model.thinking and model.thinking.after(prompt)
        if thinking and chat.continue_final_message and not thinking.opened:
            thinking = None
        lead = "" if bound or chat.continue_final_message else model.tool_format.lead
        rules = replace(rules, thinking=thinking, lead=lead)
        if not (tools := callable_tools(chat)):
            return rules
        return replace(
            rules,
            tool_format=model.tool_format,
            tools=tools,
            single_call=not chat.tool_choice.parallel,
        )

    def _discourage_calls(
        self, sampling: SamplingParams, chat: Conversation, rules: ReplyRules, vocab_size: int
    ) -> SamplingParams:
        """With tool_choice none the tools stay in the prompt, so that its cached blocks serve."""
        if not chat.tools or rules.tools:
            return sampling
        trigger = self._builder.need_chat(chat.param).format.tool_format.trigger
        token = self._builder.need_tokenizer(chat.param).added_id(trigger)
        if token is None or token >= vocab_size:
            return sampling
        biases = dict(sampling.logit_bias) | {token: _BANNED}
        return amend(sampling, logit_bias=tuple(biases.items()))

    def _hidden(
        self, fields: GenerationFields, rules: ReplyRules, sampling: SamplingParams
    ) -> frozenset[int]:
        tokenizer = self._builder.tokenizer
        hidden = frozenset(() if fields.keeps_stop else sampling.stop_token_ids)
        if tokenizer is None or not fields.skip_special_tokens:
            return hidden
        sought: Iterable[str] = rules.stops
        if thinking := rules.thinking:
            sought = chain(sought, thinking.markers, thinking.turn_markers)
        if form := rules.tool_format:
            sought = chain(sought, (form.trigger,), form.markers, form.turn_markers)
        visible = {token for text in sought if (token := tokenizer.added_id(text)) is not None}
        return (tokenizer.special - visible) | hidden

    def _compile(self, tenant: str, constraint: Constraint | None) -> Grammar | None:
        if constraint is None:
            return None
        self._builder.need_tokenizer(constraint.param)
        return self._grammars.compile(constraint.rule, constraint.param, tenant)


def _chat_grammar(
    compile_: Callable[[Constraint | None], Grammar | None],
    spec: GenerationSpec,
    chat: Conversation,
    rules: ReplyRules,
    left_out: LeftOut,
) -> Grammar | None:
    dropped = LeftOut()
    try:
        grammar = compile_(chat_constraint(spec, chat, rules, dropped))
    except RequestError as error:
        # These tools are in the grammar for another's sake, and must not bring it down.
        bystanders = any(not tool.strict for tool in rules.tools.values())
        if error.status != 400 or chat.tool_choice.mode != "auto" or not bystanders:
            raise
        return compile_(chat_constraint(spec, chat, rules, left_out, loose=True))
    left_out.things += dropped.things
    return grammar


def _output_budget(
    spec: GenerationSpec, output: int | None, prompt_tokens: int, context: int, name: str
) -> int:
    limit, room = spec.limit, context - prompt_tokens
    if limit.must_fit and output is not None and output > room:
        raise RequestError(
            f"This model's maximum context length is {context} tokens, but {name} has "
            f"{prompt_tokens} and '{limit.param}' asks for {limit.tokens} more. "
            f"Shorten the prompt, or ask for at most {room}.",
            param=limit.param,
            code="context_length_exceeded",
        )
    budget = room if output is None else min(output, room)
    if spec.fields.min_tokens > budget:
        message = f"'min_tokens' is over the {budget} tokens that this request may generate."
        raise RequestError(message, param="min_tokens")
    return budget
