// Building the page. A string only ever becomes a text node, and the page's policy refuses any that would become markup.

export const $ = (id) => document.getElementById(id);

/** `make("p.faint", {hidden: true}, "text", child)`. The properties are optional, and empty children are left out. */
export function make(kind, ...children) {
  const [tag, ...classes] = kind.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes);
  if (children[0]?.constructor === Object) Object.assign(element, children.shift());
  element.append(...children.flat().filter(Boolean));
  return element;
}

export const button = (label, onclick, kind = "button.quiet") => make(kind, { type: "button", onclick }, label);

export function copyButton(text) {
  const copy = button("Copy", async () => {
    await navigator.clipboard.writeText(text());
    copy.textContent = "Copied";
    setTimeout(() => (copy.textContent = "Copy"), 1500);
  });
  copy.hidden = !navigator.clipboard; // Browsers offer none over plain HTTP, except on loopback.
  return copy;
}

/** Terms and their values, for a `dl`. Those with no value are left out. */
export const facts = (values) =>
  Object.entries(values).flatMap(([term, value]) => (value ? make("div", make("dt", term), make("dd", value)) : []));

/** Text that is the same is left alone, so that it stays selected and is not announced again. */
export function write(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

/** Show a message, or with none hide its place. */
export function tell(element, message = "") {
  write(element, message);
  element.hidden = !message;
}

export const announce = (text) => ($("announcer").textContent = text);

/** Give a `select` these values, and choose `preferred`, or else what was chosen, if that is among them. */
export function offer(select, values, preferred, label = String) {
  if (JSON.stringify(values) === JSON.stringify([...select.options].map((option) => option.value))) return;
  const chosen = [preferred, select.value, values[0]].find((value) => values.includes(value));
  select.replaceChildren(...values.map((value) => new Option(label(value), value, false, value === chosen)));
}

/** Offer the models of one kind, each by the end of its name if no other ends so. With none, `lack` is shown. */
export function offerKind(select, lack, models, kind) {
  const names = models.filter((model) => model.kind === kind).map((model) => model.id);
  const end = (name) => name.split("/").findLast(Boolean);
  const label = (name) => (names.some((other) => other !== name && end(other) === end(name)) ? name : end(name));
  offer(select, names, kept.get(select.id), label);
  select.onchange = () => kept.set(select.id, select.value);
  lack.hidden = names.length > 0;
}

export function acceptDrops(element, take) {
  element.addEventListener("dragover", (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    element.classList.add("dropping");
  });
  element.addEventListener("dragleave", () => element.classList.remove("dropping"));
  element.addEventListener("drop", (event) => {
    element.classList.remove("dropping");
    if (!event.dataTransfer.files.length) return;
    event.preventDefault();
    take([...event.dataTransfer.files]);
  });
}

/** What lasts through a reload of this tab. The names hold the format's version. */
export const kept = {
  get: (name) => JSON.parse(sessionStorage.getItem(`v1.${name}`)),
  /** Returns whether there was room. */
  set(name, value) {
    sessionStorage.removeItem(`v1.${name}`);
    try {
      sessionStorage.setItem(`v1.${name}`, JSON.stringify(value));
      return true;
    } catch {
      return false;
    }
  },
};
