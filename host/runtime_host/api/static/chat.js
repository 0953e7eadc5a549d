// The conversation, and the request for each reply.

import { put, take } from "./composer.js";
import { $, announce, kept, offerKind, tell } from "./dom.js";
import { events, read } from "./server.js";
import { freeTools, settings } from "./settings.js";
import { questionElement, ReplyView } from "./turns.js";
import { count, plural, rounded, seconds } from "./units.js";

const object = (properties) => ({
  type: "object",
  properties,
  required: Object.keys(properties),
  additionalProperties: false,
});
const name = { type: "string", maxLength: 40 };
const STARTERS = {
  plain: { text: "Why is the sky blue? Answer in three sentences." },
  schema: {
    text: "Describe Oslo in JSON.",
    schema: object({ city: name, country: name, coastal: { type: "boolean" } }),
  },
  tools: {
    text: "What is the weather in Lima?",
    tool_choice: "required",
    tools: [{ name: "get_weather", description: "The weather in a city now.", parameters: object({ city: name }) }],
  },
};

const [scroller, problem] = [$("scroller"), $("chat-problem")];
let turns = [];
let running = null;
let unloaded = new Set();

export function offerModels(models) {
  offerKind($("chat-model"), $("no-chat"), models, "chat");
  unloaded = new Set(models.filter((model) => !model.loaded).map((model) => model.id));
}

/** Replace the turns from `start` on with `messages`, and get a reply. If none begins, it undoes that and is false. */
async function ask(messages, start = turns.length) {
  if (running) return false;
  const [before, elements] = [turns, [...$("turns").children]];
  const turn = { message: { role: "assistant", content: "" }, model: $("chat-model").value };
  const { signal } = (running = new AbortController());
  let view;
  tell(problem);
  $("send").textContent = "Stop";
  try {
    const { system, fields } = settings();
    turns = before.slice(0, start);
    for (const element of elements.slice(start)) element.remove();
    for (const message of messages) add({ message });
    const history = [...(system ? [{ role: "system", content: system }] : []), ...turns.map((each) => each.message)];
    turn.json = !!fields.response_format;
    view = add(turn);
    if (unloaded.delete(turn.model)) view.waitFor("Loading the model");
    scroller.scrollTop = scroller.scrollHeight;
    const chosen = turn.model ? { model: turn.model } : {};
    // The defaults go in the request itself, so that its receipt can be replayed.
    const defaults = await read(`console/chat/sampling?${new URLSearchParams(chosen)}`, { signal });
    const body = { ...chosen, messages: history, ...defaults, ...fields };
    turn.note = await listen(body, signal, turn.message, () => view.draw());
  } catch (error) {
    turn.note = signal.aborted ? "Stopped" : "Broken off";
    if (!signal.aborted) tell(problem, error.message);
  }
  const said = turn.message.content || turn.message.reasoning_content || turn.message.tool_calls;
  const began = said || !(signal.aborted || problem.textContent);
  if (began) {
    following(() => end(view));
    kept.set("chat-model", turn.model);
    announce(`${turn.message.content} ${turn.message.tool_calls ? "The model calls a tool." : ""} ${turn.note}`);
    if (!kept.set("turns", turns))
      tell(problem, "The conversation is now too large to last through a reload of this tab.");
  } else {
    turns = before;
    $("turns").replaceChildren(...elements);
  }
  running = null;
  $("send").textContent = "Send";
  return began;
}

/** Streams a reply into `message`, drawing at most once a frame. Returns a line about how it went. */
async function listen(request, signal, message, draw) {
  const body = { ...request, stream: true, stream_options: { include_usage: true } };
  const began = performance.now();
  let first, finish, usage, frame;
  for await (const chunk of events("v1/chat/completions", { body, signal })) {
    const { delta = {}, finish_reason } = chunk.choices[0] ?? {};
    for (const key of ["content", "reasoning_content"])
      if (delta[key]) message[key] = (message[key] ?? "") + delta[key];
    for (const { index, ...call } of delta.tool_calls ?? []) {
      const earlier = (message.tool_calls ??= [])[index];
      if (earlier) earlier.function.arguments += call.function.arguments;
      else message.tool_calls[index] = call;
    }
    if (!delta.role) first ??= performance.now();
    [finish, usage] = [finish_reason ?? finish, chunk.usage];
    frame ??= requestAnimationFrame(() => {
      frame = null;
      following(draw);
    });
  }
  if (!usage) throw new Error("The reply ended early.");
  const later = (performance.now() - first) / 1000;
  const cached = usage.prompt_tokens_details.cached_tokens;
  const reused = cached ? ` (${count(cached)} cached)` : "";
  return [
    finish === "length" &&
      (usage.completion_tokens === request.max_tokens ? "Cut at the token limit" : "Cut: the context is full"),
    `${plural(usage.prompt_tokens, "token")} in${reused}, ${count(usage.completion_tokens)} out`,
    `first after ${seconds((first - began) / 1000)}`,
    later > 0.05 && `then ${rounded((usage.completion_tokens - 1) / later)}\u00a0tok/s`,
  ]
    .filter(Boolean)
    .join(" · ");
}

function add(turn) {
  const view = turn.message.role === "assistant" ? new ReplyView(turn) : { element: questionElement(turn) };
  turns.push(turn);
  $("turns").append(view.element);
  return view;
}

function end(view) {
  const again = (...request) => (ask(...request), $("draft").focus());
  view.end(
    () => again([], turns.length - 1),
    (results) => (freeTools(), again(results)),
  );
}

/** Keep the end in view through a change, unless the reader has scrolled away from it. */
function following(change) {
  const atEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 40;
  change();
  if (atEnd) scroller.scrollTop = scroller.scrollHeight;
}

async function send() {
  const content = take();
  if (content && !(await ask([{ role: "user", content }]))) put(content);
}

$("composer").onsubmit = (event) => {
  event.preventDefault();
  if (running) running.abort();
  else send();
};
$("draft").onkeydown = (event) => {
  if (event.key === "Escape") running?.abort();
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!running) send();
};
$("new-chat").onclick = async () => {
  running?.abort();
  while (running) await new Promise((resolve) => setTimeout(resolve));
  kept.set("turns", (turns = []));
  $("turns").replaceChildren();
  tell(problem);
  $("draft").focus();
};
for (const starter of document.querySelectorAll("[data-starter]")) {
  starter.onclick = () => {
    const { tools, tool_choice, schema } = $("settings").elements;
    for (const [part, field] of Object.entries({ text: $("draft"), tools, tool_choice, schema })) {
      const written = ({ [part]: value = "" }) => (typeof value === "string" ? value : JSON.stringify(value, null, 2));
      const own = field.value && !Object.values(STARTERS).map(written).includes(field.value);
      if (!own) field.value = written(STARTERS[starter.dataset.starter]);
      field.dispatchEvent(new Event("input", { bubbles: true }));
    }
    $("draft").focus();
  };
}
for (const view of (kept.get("turns") ?? []).map(add)) if (view.turn) end(view);

export function shown() {
  scroller.scrollTop = scroller.scrollHeight;
}
