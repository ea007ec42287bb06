// The grid of pairs that match, with its cursor and its selection. It loads more as the reader scrolls.

import { $, element, fill, reason, thousands } from "./dom.js";
import { call } from "./server.js";

const VERDICTS = { keep: "Keep", drop: "Drop", caption: "Edited" };

export class Grid {
  cards = [];
  cursor = 0;
  selected = new Set(); // rows, which need not be loaded
  #found = null;
  #anchor = 0; // where a run of selected pairs begins
  #loading = null;

  /** `onChange` is called when the cursor, the selection or a card has changed. */
  constructor(onChange) {
    this.onChange = onChange;
    const ahead = { root: $("#scroller"), rootMargin: "1200px" };
    this.watcher = new IntersectionObserver(([end]) => end.isIntersecting && this.#loadMore(), ahead);
  }

  get current() {
    return this.cards[this.cursor];
  }

  /** What an action applies to. */
  get rows() {
    return this.selected.size ? [...this.selected] : this.current ? [this.current.row] : [];
  }

  get columns() {
    return getComputedStyle($("#grid")).gridTemplateColumns.split(" ").length;
  }

  show(found) {
    this.#found = found;
    this.cards = [];
    this.cursor = this.#anchor = 0;
    this.selected.clear();
    fill($("#grid"));
    $("#scroller").scrollTop = 0;
    this.#append(found.cards);
    this.#mark();
  }

  moveTo(place, { extend = false } = {}) {
    this.cursor = Math.max(0, Math.min(place, this.cards.length - 1));
    if (extend) {
      const [first, last] = [this.#anchor, this.cursor].sort((a, b) => a - b);
      this.selected = new Set(this.cards.slice(first, last + 1).map((card) => card.row));
    } else {
      this.#anchor = this.cursor;
    }
    this.#mark();
    $("#grid").children[this.cursor]?.scrollIntoView({ block: "nearest" });
  }

  toggle(place = this.cursor) {
    const row = this.cards[place]?.row;
    if (row !== undefined && !this.selected.delete(row)) this.selected.add(row);
    this.moveTo(place);
  }

  select(rows) {
    this.selected = new Set(rows);
    this.#mark();
  }

  async selectAll() {
    this.select((await call("rows", { search: this.#found.search })).rows);
  }

  /** Shows the decisions as the file has them now, whoever made them. */
  async refresh() {
    const cards = [...this.cards];
    const { decisions } = await call("decisions", { uids: cards.map((card) => card.uid) });
    cards.forEach((card, place) => {
      if (this.cards[place] !== card || JSON.stringify(card.decision) === JSON.stringify(decisions[place])) return;
      card.decision = decisions[place];
      describe($("#grid").children[place], card);
    });
    this.onChange();
  }

  async #loadMore() {
    const found = this.#found;
    if (this.#loading === found || this.cards.length >= found.total) return;
    this.#loading = found;
    try {
      const { cards } = await call("cards", { search: found.search, start: this.cards.length });
      if (found === this.#found) this.#append(cards);
    } finally {
      if (this.#loading === found) this.#loading = null;
    }
  }

  #append(cards) {
    for (const card of cards) $("#grid").append(this.#tile(card, this.cards.push(card) - 1));
    const { total } = this.#found;
    const count = `${thousands(this.cards.length)} of ${thousands(total)}`;
    $("#end").textContent = total ? count : "No pair matches. Remove a filter, or try other words.";
    // Watching afresh reports the end once more if it is still in sight.
    this.watcher.disconnect();
    this.watcher.observe($("#end"));
  }

  #tile(card, place) {
    const onclick = (event) => {
      if (event.shiftKey) return this.moveTo(place, { extend: true });
      if (event.ctrlKey || event.metaKey || event.target.matches(".tick")) return this.toggle(place);
      this.selected.clear();
      this.moveTo(place);
    };
    const picture = card.picture && element("img", { loading: "lazy", alt: "", src: card.picture });
    const tile = element(
      "figure.card",
      { role: "option", onclick, ariaSelected: this.selected.has(card.row) },
      element("div.frame", {}, picture, element("i.tick", { title: "Select" }), element("b.verdict")),
      element(
        "figcaption",
        {},
        element("p.fate", { title: card.reason.label }, reason(card.reason), element("small", {}, card.measure)),
        element("p.caption", { dir: "auto" }),
        element("p.origin", { title: card.origin }, element("bdi", {}, card.origin)),
        card.flag && element("p.flag", {}, card.flag),
      ),
    );
    tile.dataset.uid = card.uid;
    describe(tile, card);
    return tile;
  }

  #mark() {
    [...$("#grid").children].forEach((tile, place) => {
      tile.classList.toggle("cursor", place === this.cursor);
      tile.ariaSelected = this.selected.has(this.cards[place].row);
    });
    this.onChange();
  }
}

function describe(tile, { decision, caption }) {
  const edited = decision?.caption && decision.action !== "caption" ? " · edited" : "";
  tile.dataset.action = decision?.action ?? "";
  tile.querySelector(".verdict").textContent = decision ? VERDICTS[decision.action] + edited : "";
  tile.querySelector(".caption").textContent = decision?.caption || caption;
}
