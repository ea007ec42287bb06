// The filters beside the grid. They change `query`, which the server's `Query` describes, and then call `search`.

import { $, element, fill, reason, rounded, thousands } from "./dom.js";
import { call } from "./server.js";

const DECIDED = { none: "Undecided", keep: "Keep", drop: "Drop", caption: "Caption edited" };

export class Filters {
  constructor(run, query, search) {
    Object.assign(this, { query, search });
    const options = (names) => names.map((name) => element("option", { value: name }, name));
    fill(
      $("#add-column"),
      element("option", { value: "" }, "Add a filter…"),
      element("optgroup", { label: "Scores" }, options(run.scores)),
      run.columns.length && element("optgroup", { label: "The pool's columns" }, options(run.columns)),
    );
    $("#add-column").onchange = ({ target }) => {
      if (!(target.value in query.columns)) this.#addColumn(target.value);
      target.value = "";
    };
    fill(
      $("#fates"),
      run.fates.map((fate) => this.#fate(fate)),
    );
    const decided = ([name, label]) => this.#choice(query.decided, [name], element(`span.key.${name}`, {}, label));
    fill($("#decided"), Object.entries(DECIDED).map(decided));
  }

  /** `counts` are by reason, or by kind of decision. */
  count(counts) {
    for (const output of document.querySelectorAll("nav output")) {
      const names = output.dataset.names.split("\n");
      if (!names.every((name) => name in counts)) continue;
      const sum = names.reduce((total, name) => total + counts[name], 0);
      output.value = thousands(sum);
      output.parentNode.classList.toggle("empty", !sum);
    }
  }

  #fate({ label, reasons }) {
    const chosen = this.query.reasons;
    const all = this.#choice(
      chosen,
      reasons.map(({ name }) => name),
      element("b", {}, label),
    );
    return element(
      "div.fate-group",
      {},
      all,
      reasons.map((one) => this.#choice(chosen, [one.name], reason(one))),
    );
  }

  /** A tick box that puts `names` into the list `chosen`, or takes them out. */
  #choice(chosen, names, label, count = null) {
    const box = element("input", { type: "checkbox" });
    box.sync = () => (box.checked = names.every((name) => chosen.includes(name)));
    box.onchange = () => {
      const others = chosen.filter((name) => !names.includes(name));
      chosen.splice(0, Infinity, ...others, ...(box.checked ? names : []));
      for (const other of document.querySelectorAll("nav [type=checkbox]")) other.sync();
      this.search();
    };
    const tally = count === null ? element("output") : element("small", {}, thousands(count));
    tally.dataset.names = names.join("\n");
    return element("label.choice", {}, box, label, tally);
  }

  async #addColumn(name) {
    const column = await call("column", { name });
    const filter = (this.query.columns[name] = {});
    const remove = () => {
      delete this.query.columns[name];
      box.remove();
      this.search();
    };
    const inputs = { range: this.#range, values: this.#values, text: this.#text }[column.kind].call(
      this,
      column,
      filter,
    );
    const heading = element("h3", {}, name, element("button.link", { onclick: remove }, "Remove"));
    const box = element("div.column", {}, heading, inputs);
    $("#columns").append(box);
  }

  #range({ name, low, high, heights }, filter) {
    const bars = heights.map((height) => {
      const bar = element("i");
      bar.style.height = `${100 * Math.sqrt(height / Math.max(...heights))}%`;
      return bar;
    });
    const bound = (end, placeholder, ariaLabel) => {
      const onchange = ({ target }) => {
        filter[end] = target.value === "" ? null : target.valueAsNumber;
        bars.forEach((bar, place) => {
          const middle = low + ((place + 0.5) * (high - low)) / bars.length;
          bar.className = middle < (filter.low ?? -Infinity) || middle > (filter.high ?? Infinity) ? "outside" : "";
        });
        this.search();
      };
      return element("input", { type: "number", step: "any", placeholder: rounded(placeholder), ariaLabel, onchange });
    };
    const bounds = [bound("low", low, `Lowest ${name}`), "to", bound("high", high, `Highest ${name}`)];
    return [element("div.histogram", {}, bars), element("div.bounds", {}, bounds)];
  }

  #values({ values }, filter) {
    filter.values = [];
    const choice = ([value, count]) =>
      this.#choice(filter.values, [value], element("span", {}, value || "(empty)"), count);
    return element("div.values", {}, values.map(choice));
  }

  #text({ name }, filter) {
    const onchange = ({ target }) => {
      filter.text = target.value;
      this.search();
    };
    return element("input", { type: "search", placeholder: "Contains…", ariaLabel: `${name} contains`, onchange });
  }
}
