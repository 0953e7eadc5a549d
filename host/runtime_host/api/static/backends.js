// The installed backends, and what verification has found of each.

import { $, facts, make, tell } from "./dom.js";
import { read } from "./server.js";
import { count } from "./units.js";

const TONES = { pass: ".good", fail: ".bad", skipped: "" };
const WORDS = { fail: "failed", pass: "passed", skipped: "skipped" };
const HEADINGS = ["Kernel", "Status", "Error", "Allowed", "Same bits"];

export async function shown() {
  try {
    $("backend-cards").replaceChildren(...(await read("admin/backends")).data.map(backendCard));
    tell($("backends-problem"));
  } catch (error) {
    $("backend-cards").replaceChildren();
    tell($("backends-problem"), error.message);
  }
}

function backendCard({ name, usable, reason, priority, runtime_classes: reads, records }) {
  const status = usable ? make("span.chip.good", "usable") : make("span.chip", "not usable here");
  const about = `Priority ${priority}${reads.length ? ` · reads ${reads.join(", ")}` : ""}`;
  return make(
    "article.card.stack",
    make("div.row", make("h2", name), status, make("span.grow"), make("span.faint", about)),
    reason ? make("p.faint", reason) : !records.length && make("p.faint", "It has no verification record yet."),
    records.map(recordElement),
  );
}

/** Its table is made when it is first opened, as it may have hundreds of rows. */
function recordElement(record) {
  const checks = Object.entries(record.checks);
  const groups = Object.keys(WORDS).map((status) => [status, checks.filter(([, check]) => check.status === status)]);
  const summary = make(
    "summary",
    make("b", record.target),
    groups.map(
      ([status, { length }]) => length && make(`span.chip${TONES[status]}`, `${count(length)} ${WORDS[status]}`),
    ),
    make("span.faint", record.models.length ? `serving ${record.models.join(", ")}` : "not in use"),
  );
  const details = make("details.record", summary);
  const fill = () => {
    const about = {
      Device: record.device,
      Driver: record.driver,
      "Arithmetic id": record.arithmetic_id,
      File: record.path,
    };
    const head = make(
      "tr",
      HEADINGS.map((heading) => make("th", { scope: "col" }, heading)),
    );
    const table = make(
      "table",
      make("thead", head),
      make(
        "tbody",
        groups.flatMap(([, rows]) => rows.map(checkRow)),
      ),
    );
    const frame = make("div.frame", { tabIndex: 0, role: "group", ariaLabel: "Checks" }, table);
    details.append(make("dl.facts", facts(about)), frame);
  };
  details.addEventListener("toggle", fill, { once: true });
  return details;
}

function checkRow([name, { status, error, tolerance, invariant, report }]) {
  const figures = [error, tolerance].map((figure) => figure?.toExponential(1) ?? "–");
  const cells = [
    make(`span.chip${TONES[status]}`, status),
    ...figures,
    invariant === null ? "–" : invariant ? "yes" : "no",
  ];
  const kernel = make("td", make("code", name), status !== "pass" && make("p.faint", report));
  return make(
    "tr",
    kernel,
    cells.map((cell) => make("td", cell)),
  );
}
