"""The requests of OpenAI's API, as far as we can honour them. Any other field or value is refused by name."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, model_validator

MOST_CHOICES, MOST_STOPS, MOST_TOP_LOGPROBS = 16, 16, 20

StopString = Annotated[str, Field(max_length=1024)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Limit = Annotated[int, Field(ge=1, le=2**31)]
TopLogprobs = Annotated[int, Field(ge=0, le=MOST_TOP_LOGPROBS)]
Ids = Annotated[list[int], Field(fail_fast=True)]


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _null_means_unset(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        return {name: value for name, value in fields.items() if value is not None}


class StreamOptions(Strict):
    include_usage: bool = False
    include_obfuscation: Literal[False] = False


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
    logit_bias: dict[Annotated[str, Field(pattern="^[0-9]{1,9}$")], Annotated[float, Field(ge=-100, le=100)]] = {}
    seed: int | None = None
    n: Annotated[int, Field(ge=1, le=MOST_CHOICES)] = 1
    stop: StopString | Annotated[list[StopString], Field(max_length=MOST_STOPS)] = []
    response_format: ResponseFormat | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    user: str | None = None

    # Not OpenAI's, but common among other servers.
    top_k: Annotated[int, Field(ge=-1)] | None = None
    min_p: Annotated[float, Field(ge=0, le=1)] = 0
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = None
    ignore_eos: bool = False


class CompletionRequest(SamplingRequest):
    prompt: str | Ids | Annotated[list[str], Field(fail_fast=True)] | Annotated[list[Ids], Field(fail_fast=True)]
    logprobs: TopLogprobs | None = None
    echo: bool = False
    best_of: int | None = None
    suffix: Literal[""] = ""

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

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Annotated[list[TextPart], Field(fail_fast=True)] = ""

    def for_template(self) -> dict[str, Any]:
        content = self.content if isinstance(self.content, str) else "\n".join(part.text for part in self.content)
        role = "system" if self.role == "developer" else self.role
        return (self.model_extra or {}) | {"role": role, "content": content}


class ChatRequest(SamplingRequest):
    messages: Annotated[list[Message], Field(min_length=1, fail_fast=True)]
    chat_template_kwargs: dict[str, Any] = {}
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    tools: list[Any] = []
    tool_choice: Literal["auto", "none", "required"] | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True

    # These change nothing, and nothing is stored.
    functions: list[Any] = []
    function_call: Literal["auto", "none"] = "auto"
    modalities: Annotated[list[Literal["text"]], Field(fail_fast=True)] = []
    store: Literal[False] = False
    service_tier: Literal["auto", "default"] = "auto"
    metadata: dict[str, Any] = {}
    prompt_cache_key: str | None = None
    safety_identifier: str | None = None
