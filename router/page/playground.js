// A small chat, which shows for each reply the group that served it and the tokens it reused.

import { call } from "./api.js";
import { bar, byId, count, duration, el } from "./dom.js";
import { offerModels } from "./models.js";

const GROUP_COMMENT = ": x-kvmesh-group ";

let messages = []; // ends with the user's last message, or with the reply to it
let running = null; // the AbortController of the reply being streamed

export function startPlayground() {
  byId("send").addEventListener("click", (event) => {
    const repeated = event.detail > 1; // a double click's second half would stop what its first sent
    if (repeated || running) event.preventDefault();
    if (!repeated) running?.abort();
  });
  byId("chat-form").addEventListener("submit", (event) => {
    event.preventDefault();
    if (running) return;
    const content = byId("prompt").value.trim();
    if (!content) return;
    byId("prompt").value = "";
    // A message that got no reply is dropped: many templates insist that roles alternate.
    if (messages.at(-1)?.role === "user") messages.pop();
    messages.push({ role: "user", content });
    converse();
  });
  byId("prompt").addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    byId("chat-form").requestSubmit();
  });
  byId("again").addEventListener("click", () => {
    if (!mayRestart() || !byId("chat-form").reportValidity()) return;
    if (messages.at(-1).role === "assistant") messages.pop();
    converse();
  });
  byId("new-chat").addEventListener("click", () => {
    if (!mayRestart()) return;
    messages = [];
    byId("chat").replaceChildren();
    setRunning(null);
    byId("prompt").focus();
  });
}

const mayRestart = () => !running && messages.length > 0;

function setRunning(controller) {
  running = controller;
  byId("send").textContent = running ? "Stop" : "Send";
  // A button that is really disabled loses the focus.
  for (const id of ["again", "new-chat"]) byId(id).setAttribute("aria-disabled", !mayRestart());
}

async function converse() {
  const thought = el("p.thought");
  const answer = el("p");
  const turn = el("div.turn.assistant", thought, answer);
  byId("chat").append(el("div.turn.user", messages.at(-1).content), turn);
  setRunning(new AbortController());
  scrollDown();
  try {
    turn.append(await stream(thought, answer));
  } catch (error) {
    turn.append(running.signal.aborted ? el("p.aside", "Stopped") : el("p.error", error.message));
  }
  if (answer.textContent) messages.push({ role: "assistant", content: answer.textContent });
  setRunning(null);
  scrollDown();
}

/** Writes the reply into the two elements, and returns the line that describes it. */
async function stream(thought, answer) {
  const { signal } = running;
  const models = await (await call("v1/models", { signal })).json();
  offerModels(models.data.map(({ id }) => id));
  const body = {
    model: byId("chat-model").value,
    messages,
    max_tokens: byId("max-tokens").valueAsNumber || null,
    stream: true,
    stream_options: { include_usage: true },
  };
  const began = performance.now();
  const response = await call("v1/chat/completions", { body, signal });
  let firstToken = null;
  let usage = null;
  const groups = [response.headers.get("x-kvmesh-group")].filter(Boolean);
  for await (const chunk of events(response, (group) => groups.push(group))) {
    if (chunk.error) throw new Error(chunk.error.message);
    usage = chunk.usage ?? usage;
    const delta = chunk.choices[0]?.delta ?? {};
    const reasoning = delta.reasoning ?? delta.reasoning_content;
    if (!delta.content && !reasoning) continue;
    firstToken ??= (performance.now() - began) / 1000;
    thought.append(reasoning ?? "");
    answer.append(delta.content ?? "");
    scrollDown();
  }
  if (!usage) throw new Error("The reply was cut off.");
  const reused = usage.prompt_tokens_details.cached_tokens;
  return el("div.receipt",
    bar(usage.prompt_tokens, ["device", reused]),
    el("b.reuse", `${count(reused)} of ${count(usage.prompt_tokens)} prompt tokens reused`),
    el("span.id", groups.join(" → ")),
    firstToken !== null && el("span", `first token ${duration(firstToken)}`));
}

/** The JSON of each server-sent event. A comment tells when another group has taken over. */
async function* events(response, onGroup) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let part = await reader.read(); !part.done; part = await reader.read()) {
    const lines = (rest + part.value).split("\n");
    rest = lines.pop();
    for (const line of lines) {
      if (line.startsWith("data: {")) yield JSON.parse(line.slice("data: ".length));
      else if (line.startsWith(GROUP_COMMENT)) onGroup(line.slice(GROUP_COMMENT.length));
    }
  }
}

function scrollDown() {
  byId("chat").scrollTop = byId("chat").scrollHeight;
}
