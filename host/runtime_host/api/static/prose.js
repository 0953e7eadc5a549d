// A model's text, with its code, headings and emphasis set off. It makes no link and loads no image.

import { copyButton, make } from "./dom.js";

const FENCE = /^\s*(`{3,})([^`]*)$/;
const HEADING = /^#{1,6} (?=\S)/;
const MARKED = /(`[^`]+`|(?<![\w*])\*\*(?=\S)[^*]+\*\*(?![\w*]))/;
const JSON_PART = /("(?:[^"\\]|\\.)*"?|\{\s*\}|\[\s*\])|([{[])|([}\]])|([,:])|\s+/gs;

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
    if (this.#fence) return this.#fence.code.appendChild(new Text(`${line}\n`));
    const parts = line.replace(HEADING, "").split(MARKED);
    const marked = (part) => (part[0] === "`" ? make("code", part.slice(1, -1)) : make("strong", part.slice(2, -2)));
    const content = parts.map((part, index) => (index % 2 ? marked(part) : part));
    return this.element.appendChild(make(HEADING.test(line) ? "p.heading" : "p", { dir: "auto" }, content));
  }
}

/** JSON that arrives in pieces, indented. It is never parsed, which would round its numbers. */
export class Json {
  #code = make("code");
  #text = "";

  constructor(title) {
    this.element = codeBlock(title, this.#code);
  }

  add(piece) {
    let depth = 0;
    const line = (step) => `\n${"  ".repeat((depth = Math.max(0, depth + step)))}`;
    this.#code.textContent = (this.#text += piece).replace(JSON_PART, (_, whole, open, close, mark) => {
      if (mark) return mark === "," ? `,${line(0)}` : ": ";
      return open ? open + line(1) : close ? line(-1) + close : (whole ?? " ".repeat(!depth));
    });
  }
}

function codeBlock(title, code) {
  const caption = make("figcaption", make("span", title), copyButton(() => code.textContent));
  return make("figure.block", caption, make("pre", code));
}
