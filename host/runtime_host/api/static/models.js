// The server's models, each with a button that loads or stops it.

import { $, announce, button, facts, make, tell, write } from "./dom.js";
import { poll, read } from "./server.js";
import { bytes, clock, count } from "./units.js";

const TONES = { active: "good", starting: "busy", stopping: "busy", failed: "bad", unavailable: "bad" };
const STOPS = {
  explicit_stop: "It was stopped, and refuses requests until it is loaded.",
  cap_reached: "It has reached its spending cap.",
  idle_timeout: "It was idle. The next request loads it.",
  evicted: "It made room for another. The next request loads it.",
};

const cards = new Map();

/** It is updated in place, so that its button keeps the focus. */
class Card {
  #phase = make("span.chip");
  #action = button("", () => this.#command(), "button");
  #facts = make("dl.facts");
  #remark = make("p.faint");
  #problem = make("p.problem", { role: "alert", hidden: true });

  constructor(name) {
    const head = make("div.row", make("h2", name), this.#phase, make("span.grow"), this.#action);
    this.element = make("article.card.stack", head, this.#facts, this.#remark, this.#problem);
  }

  show(model) {
    if (this.model && this.model.phase !== model.phase) announce(`${model.id}: ${model.phase}`);
    this.model = model;
    const { usage, availability } = model;
    const phase = model.state === "unavailable" && model.phase !== "failed" ? "unavailable" : model.phase;
    const verb = model.desiredState === "active" ? "Stop" : "Load";
    this.#phase.className = `chip ${TONES[phase] ?? ""}`;
    write(this.#phase, phase);
    write(this.#action, verb);
    this.#action.ariaLabel = `${verb} ${model.id}`;
    const listed = facts({
      Backend: model.backend,
      Precision: model.precision,
      Context: model.context && count(model.context),
      Memory: model.memoryBytes && bytes(model.memoryBytes),
      Requests: verb === "Stop" && `${model.activeRequests} open, ${model.waitingRequests} waiting`,
      "Active for": usage.startedAt && clock(usage.quantityMillis / 1000),
      Cost: usage.chargedUsd && `$${usage.chargedUsd}${usage.customerCapUsd ? ` of $${usage.customerCapUsd}` : ""}`,
      Aliases: model.aliases.join(", "),
      Adapters: model.adapters.join(", "),
    });
    this.#facts.replaceChildren(...listed);
    const expiry =
      usage.idleExpiresAt && `If it stays idle, it unloads at ${new Date(usage.idleExpiresAt).toLocaleTimeString()}.`;
    const idle = phase === "stopped" && (STOPS[usage.stopReason] ?? "The first request loads it.");
    tell(this.#remark, availability.message || expiry || idle || "");
  }

  async #command() {
    const { id: model, desiredState, revision: expectedRevision } = this.model;
    const action = desiredState === "active" ? "stop" : "activate";
    const operationId = `console-${crypto.getRandomValues(new BigUint64Array(1))}`;
    tell(this.#problem);
    try {
      this.show((await read("admin/models", { body: { model, action, operationId, expectedRevision } })).control);
    } catch (error) {
      tell(this.#problem, error.message);
    }
  }
}

export async function shown() {
  try {
    const { data, memory } = await read("admin/models");
    for (const model of data) {
      if (!cards.has(model.id)) $("model-cards").append(cards.set(model.id, new Card(model.id)).get(model.id).element);
      cards.get(model.id).show(model);
    }
    const listed = new Set(data.map((model) => model.id));
    for (const [name, card] of cards) if (!listed.has(name) && cards.delete(name)) card.element.remove();
    const [figure, bar] = $("memory").children;
    write(figure, `Memory: ${bytes(memory.usedBytes)} of ${bytes(memory.limitBytes)}`);
    [bar.value, $("memory").hidden] = [memory.usedBytes / memory.limitBytes, false];
    tell($("models-problem"));
  } catch (error) {
    tell($("models-problem"), error.message);
  }
}

poll(() => !document.hidden && !$("models-view").hidden, shown);
