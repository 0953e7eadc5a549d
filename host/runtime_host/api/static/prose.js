// A model's text, with its code, headings and emphasis set off. It makes no link and loads no image.

import { copyButton, make } from "./dom.js";

const FENCE = /^\s*(`{3,})([^`]*)$/;
const HEADING = /^#{1,6} (?=\S)/;
const MARKED = /(`[^`]+`|(?<![\w*])\*\*(?=\S)[^*]+\*\*(?![\w*]))/;
const JSON_PART = /"(?:[^"\\]|\\.?)*"?|\{\s*\}|\[\s*\]|./gs;

/** Text that arrives in pieces. A line that has ended is never set again. */
export class Prose {
  element = make("div.prose");
  #line = "";
  #draft = null;
  #fence = null;

  add(piece) {
    const lines = (this.#line + piece).split("\n");
    this.#line = lines.pop();
    this.#draft?.remove();
    for (const line of lines) this.#finish(line);
    this.#draft = this.#line && !FENCE.test(this.#line) ? this.#set(this.#line) : null;
  }

  #finish(line) {
    const [, ticks, language] = line.match(FENCE) ?? [];
    if (ticks && !this.#fence) {
      const code = make("code");
      this.element.append(codeBlock(language.trim(), code));
      this.#fence = { ticks, code };
    } else if (ticks?.startsWith(this.#fence.ticks) && !language.trim()) this.#fence = null;
    else this.#set(line);
  }

  #set(line) {
    if (this.#fence) return this.#fence.code.appendChild(make("span", `${line}\n`));
    const parts = line.replace(HEADING, "").split(MARKED);
    const marked = (part) => (part[0] === "`" ? make("code", part.slice(1, -1)) : make("strong", part.slice(2, -2)));
    const content = parts.map((part, index) => (index % 2 ? marked(part) : part));
    return this.element.appendChild(make(HEADING.test(line) ? "p.heading" : "p", { dir: "auto" }, content));
  }
}

/** JSON that arrives in pieces, indented. It is never parsed, which would round its numbers. */
export class Json {
  #code = make("code");
  #draft = this.#code.appendChild(make("span"));
  #rest = ""; // What follows the last comma. All before that is never set again.
  #depth = 0;

  constructor(title) {
    this.element = codeBlock(title, this.#code);
  }

  add(piece) {
    const text = (this.#rest += piece);
    let depth = this.#depth;
    const indent = (step) => "  ".repeat((depth = Math.max(0, depth + step)));
    let shown = indent(0);
    for (const { 0: part, index } of text.matchAll(JSON_PART)) {
      if (part === ",") {
        this.#draft.before(make("span", `${shown},\n`));
        [this.#rest, this.#depth, shown] = [text.slice(index + 1), depth, indent(0)];
      } else if (part === "{" || part === "[") shown += `${part}\n${indent(1)}`;
      else if (part === "}" || part === "]") shown += `\n${indent(-1)}${part}`;
      else if (part.trim() || !depth) shown += part === ":" ? ": " : part;
    }
    this.#draft.textContent = shown;
  }
}

function codeBlock(title, code) {
  const caption = make(
    "figcaption",
    make("span", title),
    copyButton(() => code.textContent),
  );
  return make("figure.block", caption, make("pre", code));
}
