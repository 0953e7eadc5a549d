// How each turn of a conversation looks. A turn is {message} in OpenAI's shape, and a reply's also has {json, note}.

import { button, copyButton, make } from "./dom.js";
import { Json, Prose } from "./prose.js";

export function questionElement({ message: { role, content } }) {
  const parts = typeof content === "string" ? [{ text: content }] : content;
  const shown = parts.map(({ text, image_url }) =>
    image_url ? make("img", { src: image_url.url, alt: "An attached image" }) : make("p", { dir: "auto" }, text),
  );
  return make(`article.${role}`, role === "tool" ? make("h2", "Tool result") : make("h2.unseen", "You"), shown);
}

/** It shows what has been added to the turn since it was last drawn. */
export class ReplyView {
  #thought = make("p", { dir: "auto" });
  #thinking = make("details.thinking", { hidden: true }, make("summary", "Reasoning"), this.#thought);
  #calls = make("div.stack");
  #drawn = new Map();
  #callViews = [];
  #waiting = null;

  constructor(turn) {
    this.turn = turn;
    this.text = turn.json ? new Json("json") : new Prose();
    this.text.element.hidden = true;
    const parts = [make("h2", turn.model), this.#thinking, this.text.element, this.#calls];
    this.element = make("article.assistant", { ariaBusy: "true" }, parts);
  }

  /** Say why nothing comes yet. */
  waitFor(reason) {
    this.#waiting = this.element.appendChild(make("p.faint", reason));
  }

  draw() {
    this.#waiting?.remove();
    const { content, reasoning_content: reasoning = "", tool_calls: calls = [] } = this.turn.message;
    const thinking = !content && !calls.length;
    if (reasoning && this.#thinking.hidden) Object.assign(this.#thinking, { hidden: false, open: thinking });
    if (!thinking && this.text.element.hidden && !this.#callViews.length) this.#thinking.open = false;
    this.text.element.hidden = !content;
    this.#catchUp(this.#thought, reasoning, "append");
    this.#catchUp(this.text, content, "add");
    calls.forEach(({ function: call }, index) => {
      if (!this.#callViews[index]) {
        this.#callViews[index] = new Json(`Tool call: ${call.name}`);
        this.#calls.append(this.#callViews[index].element);
      }
      this.#catchUp(this.#callViews[index], call.arguments, "add");
    });
  }

  /** `retry` and `answer` are offered only while it is the last turn. `answer` gets a tool message for each call. */
  end(retry, answer) {
    const { message, note } = this.turn;
    this.draw();
    this.element.ariaBusy = null;
    if (message.tool_calls) this.element.append(resultsForm(message.tool_calls, answer));
    const copy = message.content && copyButton(() => message.content);
    this.element.append(
      make("footer.row", make("span.grow", note), copy, button("Retry", retry, "button.quiet.if-last")),
    );
  }

  #catchUp(view, text, method) {
    const fresh = text.slice(this.#drawn.get(view) ?? 0);
    if (fresh) view[method](fresh);
    this.#drawn.set(view, text.length);
  }
}

function resultsForm(calls, answer) {
  const fields = calls.map(() =>
    make("textarea.code", { rows: 1, required: true, placeholder: "What the tool would return" }),
  );
  const labels = calls.map((call, index) =>
    make("label", `Result of ${calls.length > 1 ? `call ${index + 1}, ` : ""}${call.function.name}`, fields[index]),
  );
  function onsubmit(event) {
    event.preventDefault();
    answer(calls.map((call, index) => ({ role: "tool", tool_call_id: call.id, content: fields[index].value })));
  }
  return make("form.stack.if-last", { onsubmit }, labels, make("div", make("button", "Send results")));
}
