"""The settings that name a model's files, and say how its text is read."""

from typing import Any

from pydantic import BaseModel, ConfigDict, Field, ValidationInfo, field_validator

from kvmesh.cluster.config.values import JsonObject, check_showable

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class ModelSettings(BaseModel):
    """Where the model's files are, and how its text is read. Gateways and groups both need it."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        hide_input_in_errors=True,
        use_attribute_docstrings=True,
    )

    model: str = Field(default=DEFAULT_MODEL, min_length=1)
    """A name on the Hugging Face hub, or a folder."""
    revision: str | None = None
    """A branch, tag or commit on the hub."""
    download_dir: str | None = None
    """Where each node keeps downloaded models. Unset: the Hugging Face cache."""
    served_model_name: str | tuple[str, ...] | None = None
    """The names that clients may use; replies give the first. Unset: the model as given."""
    tokenizer: str | None = Field(default=None, min_length=1)
    """A hub name or a folder to take the tokenizer from. Unset: the model's own."""
    hf_overrides: JsonObject = {}
    """Values that replace those in the model's config.json."""

    chat_template: str | None = None
    """A Jinja file, or the template itself, to use in place of the model's."""
    default_chat_template_kwargs: JsonObject = {}
    """Variables for the chat template. A request's chat_template_kwargs win over them."""
    tool_call_parser: str | None = Field(default=None, min_length=1)
    """The format of the model's tool calls. Unset: recognised from the chat template."""
    reasoning_parser: str | None = Field(default=None, min_length=1)
    """The format of the model's thinking. Unset: recognised from the chat template."""
    generation_config: str = Field(default="auto", min_length=1)
    """Where sampling defaults come from: auto (the model), vllm (neutral ones), or a folder."""
    override_generation_config: JsonObject = {}
    """Sampling defaults that win over those of --generation-config."""

    def __hash__(self) -> int:
        return hash(tuple(value for _, value in self if not isinstance(value, dict | tuple)))

    @property
    def model_name(self) -> str:
        """The name that replies give."""
        return self.model_names[0]

    @property
    def model_names(self) -> tuple[str, ...]:
        """Every name that clients may use."""
        names = self.served_model_name or self.model
        return (names,) if isinstance(names, str) else tuple(dict.fromkeys(names))

    @field_validator("*", mode="before")
    @classmethod
    def _no_booleans(cls, value: Any, info: ValidationInfo) -> Any:
        # YAML reads `on` and `no` as booleans, which would otherwise pass for 1 and 0.
        if (
            isinstance(value, bool)
            and cls.model_fields[info.field_name or ""].annotation is not bool
        ):
            raise ValueError("is not a yes-or-no setting")
        return value

    @field_validator("model", "served_model_name")
    @classmethod
    def _showable_name(cls, value: Any) -> Any:
        for name in (value,) if isinstance(value, str) else value or ():
            check_showable(name)
        return value
