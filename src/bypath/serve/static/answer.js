// Getting one answer: fitting the chat into the context, and reading the stream into its turn.
"use strict";

function newTurn(question) {
  return {
    question,
    content: "",
    reasoning: "",
    model: "",
    isChat: true,
    dropped: 0,  // how many of the chat's first turns the model did not see
    tokens: 0,
    speed: 0,  // tokens a second
    ending: "",  // "" while it runs, and then "done" or a key of ENDINGS
    routing: null,
  };
}

const hasText = turn => Boolean(turn.content || turn.reasoning);

// Half go at once. That leaves room for answers, and the prefix cache then serves several turns before the next drop.
const droppingMore = (dropped, earlier) => dropped + Math.ceil((earlier.length - dropped) / 2);

// `replaced` is the turn that this one retries, if any. `onChange` is called whenever `turn` has changed.
async function answer(turn, earlier, replaced, signal, onChange) {
  const model = await currentModel(signal), latest = replaced ?? earlier.at(-1);
  Object.assign(turn, {model: model.name, isChat: model.isChat});
  if (latest?.model === model.name) {  // another model has another context
    turn.dropped = replaced?.ending === "crowded" ? droppingMore(latest.dropped, earlier) : latest.dropped;
  }
  const canDrop = () => model.isChat && turn.dropped < earlier.length;
  let response;
  while (!response) {
    try {
      response = await request(turn, earlier.slice(turn.dropped), signal);
    } catch (error) {
      if (!(error instanceof TooLong)) throw error;
      if (!canDrop()) throw tooLongAlone(model);
      turn.dropped = droppingMore(turn.dropped, earlier);
    }
  }
  onChange();
  const {reason, usage} = await readStream(turn, response, onChange);
  const isFull = usage?.total_tokens >= model.context;
  turn.ending = reason !== "length" ? "done" : !isFull ? "limit" : canDrop() ? "crowded" : "context";
}

function tooLongAlone({isChat, context}) {
  const remedy = isChat && $("system").value.trim() ? "Shorten it, or the system prompt in Settings." : "Shorten it.";
  return new Error(`This message is too long even by itself: the context holds ${counted(context, "token")}. ${remedy}`);
}

function request(turn, earlier, signal) {
  const messages = earlier.flatMap(({question, content, reasoning}) => [
    {role: "user", content: question},
    {role: "assistant", content, ...(reasoning && {reasoning_content: reasoning})},
  ]);
  // A completion's default is 16 tokens, and -1 is the rest of the context.
  const fields = turn.isChat ? chatFields([...messages, {role: "user", content: turn.question}]) : {prompt: turn.question, max_tokens: -1};
  const body = {...fields, ...samplingFields(), routing: true, stream: true, stream_options: {include_usage: true}};
  return call(turn.isChat ? "v1/chat/completions" : "v1/completions", {method: "POST", body: JSON.stringify(body), signal});
}

async function readStream(turn, response, onChange) {
  let reason, usage, firstAt, lastAt;
  for await (const chunk of chunksOf(response)) {
    const choice = chunk.choices[0];
    const content = choice?.text ?? choice?.delta?.content ?? "", reasoning = choice?.delta?.reasoning_content ?? "";
    if (content || reasoning) {
      turn.content += content;
      turn.reasoning += reasoning;
      turn.tokens += 1;  // an estimate, until the usage comes
      lastAt = performance.now();
      firstAt ??= lastAt;
    }
    reason = choice?.finish_reason ?? reason;
    usage = chunk.usage ?? usage;
    turn.routing = choice?.routing ?? turn.routing;
    turn.tokens = usage?.completion_tokens ?? turn.tokens;
    turn.speed = lastAt > firstAt ? (turn.tokens - 1) * 1000 / (lastAt - firstAt) : 0;
    onChange();
  }
  return {reason, usage};
}
