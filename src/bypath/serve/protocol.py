"""The requests of OpenAI's API, as far as we can honour them. Any other field or value is refused by name."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, model_validator

from bypath.files import digest_of

MOST_CHOICES, MOST_STOPS, MOST_TOP_LOGPROBS, MOST_MESSAGES = 16, 16, 20, 4096

StopString = Annotated[str, Field(max_length=1024)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Limit = Annotated[int, Field(ge=-1, le=2**31)]  # -1 is the rest of the context
TopLogprobs = Annotated[int, Field(ge=0, le=MOST_TOP_LOGPROBS)]
TokenId = Annotated[str, Field(pattern="^[0-9]{1,9}$")]
Ids = Annotated[list[int], Field(fail_fast=True)]

# Other servers' fields, which clients send by habit. Each is accepted at the value that turns it off.
SWITCHED_OFF: dict[str, Any] = {
    **dict.fromkeys(["best_of", "length_penalty", "num_beams", "repeat_penalty", "tfs_z", "typical_p"], 1),
    **dict.fromkeys(["min_tokens", "mirostat", "top_a"], 0),
    **dict.fromkeys(["continue_final_message", "echo", "include_stop_str_in_output", "use_beam_search"], False),
    **dict.fromkeys(["add_generation_prompt", "cache_prompt", "skip_special_tokens"], True),
    "stop_token_ids": [],
}


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _drop_unset(cls, fields: Any) -> Any:
        """Of the unknown fields only one stays, since each would cost an error."""
        if not isinstance(fields, dict):
            return fields
        given = {name: value for name, value in fields.items() if value is not None}
        if cls.model_config["extra"] != "forbid":
            return given
        known = {field.alias or name for name, field in cls.model_fields.items()}
        unknown = [name for name in given if name not in known and SWITCHED_OFF.get(name) != given[name]]
        return {name: given[name] for name in (*(name for name in given if name in known), *unknown[:1])}


class StreamOptions(Strict):
    include_usage: bool = False
    include_obfuscation: bool = False


class NamedSchema(Strict):
    name: str = ""
    description: str = ""
    value: dict[str, Any] = Field({}, alias="schema")
    strict: bool = True  # a schema is always enforced


class ResponseFormat(Strict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None


class SamplingRequest(Strict):
    """What both endpoints take. An unset sampling field follows the model's generation_config.json."""

    model: str | None = None
    max_tokens: Limit | None = None
    max_completion_tokens: Limit | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    frequency_penalty: Penalty = 0
    presence_penalty: Penalty = 0
    logit_bias: Annotated[dict[TokenId, Annotated[float, Field(ge=-100, le=100)]], Field(fail_fast=True)] = {}
    seed: int | None = None
    n: Annotated[int, Field(ge=1, le=MOST_CHOICES)] = 1
    stop: StopString | Annotated[list[StopString], Field(max_length=MOST_STOPS)] = []
    response_format: ResponseFormat | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    # Requests that differ in any of these share no prefix.
    user: str | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None
    cache_salt: str | None = None

    # Not OpenAI's, but common among other servers.
    top_k: Annotated[int, Field(ge=-1)] | None = None
    min_p: Annotated[float, Field(ge=0, le=1)] = 0
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = None
    ignore_eos: bool = False

    # These change nothing, and nothing is stored.
    store: bool = False
    metadata: dict[str, Any] = {}
    service_tier: str = "auto"
    prompt_cache_retention: str | None = None
    prompt_cache_options: dict[str, Any] = {}

    routing: bool = False  # ours: each choice ends with the routes of its tokens

    @property
    def cache_scope(self) -> str:
        """A digest, since it may be saved."""
        return digest_of([self.user, self.safety_identifier, self.prompt_cache_key, self.cache_salt])

    @property
    def token_limit(self) -> int | None:
        return self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens


class CompletionRequest(SamplingRequest):
    prompt: str | Ids | Annotated[list[str], Field(fail_fast=True)] | Annotated[list[Ids], Field(fail_fast=True)]
    logprobs: TopLogprobs | None = None
    echo: bool = False
    best_of: int | None = None
    suffix: str = ""

    def prompts(self) -> list[Any]:
        several = isinstance(self.prompt, list) and self.prompt and not isinstance(self.prompt[0], int)
        return list(self.prompt) if several else [self.prompt]


class TextPart(Strict):
    model_config = ConfigDict(extra="ignore")

    type: Literal["text"]
    text: str


class Message(Strict):
    """Other fields, such as an earlier turn's `tool_calls`, go to the chat template."""

    model_config = ConfigDict(extra="allow")

    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | Annotated[list[TextPart], Field(fail_fast=True)] = ""

    def for_template(self) -> dict[str, Any]:
        content = self.content if isinstance(self.content, str) else "\n".join(part.text for part in self.content)
        role = "system" if self.role == "developer" else self.role
        return (self.model_extra or {}) | {"role": role, "content": content}


class ChatRequest(SamplingRequest):
    messages: Annotated[list[Message], Field(min_length=1, max_length=MOST_MESSAGES, fail_fast=True)]
    chat_template_kwargs: dict[str, Any] = {}
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    tools: list[Any] = []
    tool_choice: Literal["auto", "none", "required"] | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None  # "none" turns reasoning off. Any other turns it on, and goes to the template
    thinking_token_budget: Annotated[int, Field(ge=0)] | None = None
    # The older spelling of tools and tool_choice.
    functions: list[Any] = []
    function_call: Literal["auto", "none"] | dict[str, Any] = "auto"

    # These change nothing.
    modalities: Annotated[list[Literal["text"]], Field(fail_fast=True)] = []
    verbosity: str | None = None
    prediction: dict[str, Any] = {}
