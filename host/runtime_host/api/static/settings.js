// The chat's settings, as the fields of a request.

import { $, kept, make } from "./dom.js";

const form = $("settings");
const NUMBERS = ["temperature", "top_p", "top_k", "min_p", "max_tokens", "seed"];
const JSON_FIELDS = { tools: "Tools", schema: "Reply schema" };
const CHIPS = {
  system: () => "system message",
  temperature: (value) => `temperature ${value}`,
  top_p: (value) => `top p ${value}`,
  top_k: (value) => `top k ${value}`,
  min_p: (value) => `min p ${value}`,
  max_tokens: (value) => `at most ${value} tokens`,
  seed: (value) => `seed ${value}`,
  reasoning_effort: (value) => `reasoning ${value}`,
  tools: () => "tools",
  tool_choice: (value) => `tool choice ${value}`,
  schema: () => "schema",
};

const given = () => Object.fromEntries([...new FormData(form)].filter(([, value]) => value.trim()));

/** Once a call is answered, requiring another would never let the model reply. */
export function freeTools() {
  if (form.elements.tool_choice.value === "required") form.elements.tool_choice.value = "";
  changed();
}

function reveal(open) {
  form.hidden = !open;
  $("show-settings").ariaExpanded = open;
}

/** The system message, and the other fields. It throws if one is not valid, and shows which. */
export function settings() {
  const values = given();
  for (const field of form.querySelectorAll(":invalid"))
    refuse(field, field.labels[0].firstChild.data, field.validationMessage);
  for (const name of NUMBERS) values[name] &&= Number(values[name]);
  for (const [name, label] of Object.entries(JSON_FIELDS)) {
    try {
      values[name] &&= JSON.parse(values[name]);
    } catch (error) {
      refuse(form.elements[name], label, `This is not JSON. ${error.message}`);
    }
  }
  const { system, schema, tools, ...fields } = values;
  if (tools !== undefined)
    fields.tools = [tools].flat().map((tool) => (tool?.function ? tool : { type: "function", function: tool }));
  if (schema !== undefined)
    fields.response_format = { type: "json_schema", json_schema: { name: "reply", schema, strict: true } };
  return { system, fields };
}

function refuse(field, label, reason) {
  reveal(true);
  field.focus();
  throw new Error(`${label}: ${reason}`);
}

function changed() {
  const values = given();
  kept.set("settings", values);
  $("in-force").replaceChildren(
    ...Object.entries(values).map(([name, value]) => make("span.chip", CHIPS[name](value))),
  );
}

form.oninput = changed;
form.onreset = () => setTimeout(changed);
form.onsubmit = (event) => event.preventDefault();
$("show-settings").onclick = () => reveal(form.hidden);
for (const [name, value] of Object.entries(kept.get("settings") ?? {})) form.elements[name].value = value;
changed();
