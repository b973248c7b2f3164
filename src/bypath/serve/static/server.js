// Requests to the server that sent this page: its key, its model and its streams.
"use strict";

class ConnectionLost extends Error {}
class TooLong extends Error {}

let apiKey = "";  // never stored, so a reload asks for it again

// To the page, a request that fails without an answer and a stream that breaks off are the same.
function asLost(error) {
  throw error.name === "AbortError" ? error : new ConnectionLost("The connection to the server was lost.");
}

async function call(path, options) {
  const headers = {"Content-Type": "application/json", ...(apiKey && {Authorization: `Bearer ${apiKey}`})};
  const response = await fetch(path, {...options, headers, cache: "no-store"}).catch(asLost);
  $("unlock").hidden = response.status !== 401;
  if (response.ok) return response;
  if (response.status === 401) throw new Error(apiKey ? "The server refused that API key." : "This server needs its API key.");
  const {error} = await response.json().catch(() => ({}));
  const isTooLong = error?.code === "context_length_exceeded" || response.status === 413;
  throw new (isTooLong ? TooLong : Error)(error?.message ?? `The server answered with status ${response.status}.`);
}

// Every message asks again, since the server may have restarted with another model.
async function currentModel(signal) {
  const [card] = (await (await call("v1/models", {signal})).json().catch(asLost)).data;
  const isChat = card.has_chat_template;
  document.title = $("name").textContent = $("name").title = card.id;
  document.body.classList.toggle("no-template", !isChat);
  $("hint").textContent = isChat ? "Send a message to begin." : "This model has no chat template, so it continues each text that you send.";
  return {name: card.id, isChat, context: card.limits.context};
}

async function* chunksOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ;) {
    const {value, done} = await reader.read().catch(asLost);
    if (done) asLost(new Error());
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    // The other lines are blank, or comments that keep the connection alive.
    for (const line of lines.filter(each => each.startsWith("data:"))) {
      const data = line.slice("data:".length).trim();
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
}
