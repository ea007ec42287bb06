// The panel beside the grid: the pair under the cursor and why it met its fate, or else the selection.

import { $, element, fill, pairs, reason, rounded } from "./dom.js";
import { latest } from "./server.js";

const MOST_IN_PILE = 12;
const explain = latest("explain");

export class Details {
  #shown = null; // a card; null for a selection
  #caption = null; // as the editor was filled

  constructor(grid, map, decisions, showLike) {
    Object.assign(this, { grid, map, decisions, showLike });
    $("#note").onchange = ({ target }) => decisions.make(grid.rows, { kind: "note", text: target.value });
    $("#caption").oninput = () => (this.#unsaved = true);
    $("#save").onclick = () => this.#saveCaption();
    // Clicking elsewhere loses no typing. One caption for many pairs is saved only on request.
    $("#caption").onblur = () => this.#shown && document.hasFocus() && this.#saveCaption();
    $("#caption").onkeydown = (event) => {
      if (event.key === "Escape") {
        this.#unsaved = false;
        this.draw();
      } else if (event.key === "Enter" && !event.shiftKey && !event.isComposing) {
        event.preventDefault();
        this.#saveCaption();
        event.target.blur();
      }
    };
  }

  get #unsaved() {
    return !$("#save").hidden;
  }

  set #unsaved(unsaved) {
    $("#save").hidden = !unsaved;
  }

  async #saveCaption() {
    if (!this.#unsaved) return;
    const [card, text] = [this.#shown, $("#caption").value];
    this.#unsaved = false;
    if (await this.decisions.make(this.grid.rows, { kind: "caption", text, replaces: this.#caption })) return;
    await this.grid.refresh(); // so that a second try replaces the other person's caption
    if (card !== this.#shown) return;
    $("#caption").value = text;
    this.#unsaved = true;
  }

  draw() {
    const { current, selected, cards } = this.grid;
    $("#details").hidden = !current;
    if (!current) return;
    const chosen = cards.filter((card) => selected.has(card.row));
    const card = selected.size > 1 ? null : (chosen[0] ?? current);
    const moved = card !== this.#shown;
    this.#shown = card;
    this.#drawDecision(card, moved);
    if (!card) this.#drawSelection(chosen, selected.size);
    else if (moved) this.#drawPair(card);
  }

  #drawDecision(card, moved) {
    const decision = card?.decision;
    for (const action of ["keep", "drop"]) $(`#${action}`).ariaPressed = decision?.action === action;
    $("#keep").disabled = card && !card.may_keep;
    $("#drop").disabled = $("#caption").disabled = card && !card.readable;
    $("#clear").disabled = $("#note").hidden = card && !decision;
    $("#original").textContent = decision?.caption ? `The pool has: ${card.caption}` : "";
    $("#reviewer").textContent = decision?.reviewer ? `Decided by ${decision.reviewer}` : "";
    // What someone is typing is not replaced under their hands.
    if (moved || document.activeElement !== $("#note")) $("#note").value = decision?.note ?? "";
    if (this.#unsaved && !moved) return;
    this.#caption = card && (decision?.caption || card.caption);
    Object.assign($("#caption"), { value: this.#caption ?? "", placeholder: card ? "" : "One caption for them all" });
    this.#unsaved = false;
  }

  #drawSelection(chosen, count) {
    const pile = chosen
      .slice(0, MOST_IN_PILE)
      .map(({ picture }) => picture && element("img", { src: picture, alt: "" }));
    const none = element("button.link", { onclick: () => this.grid.select([]) }, "Select none");
    fill($("#shown"), element("h3", {}, `${pairs(count)} selected`, none), element("div.pile", {}, pile));
    fill($("#why"));
  }

  async #drawPair(card) {
    const picture = card.picture && element("img", { src: `${card.picture}?large`, alt: "" });
    const whole = { href: `${card.picture}?whole`, target: "_blank", title: "Open at full size" };
    fill($("#shown"), picture && element("a.frame", whole, picture));
    const about = await explain({ row: card.row });
    if (!about || card !== this.#shown) return;
    this.map.pointAt(about.point);
    const like = element(
      "button.link",
      { onclick: () => this.showLike(card) },
      "More like this ",
      element("kbd", {}, "M"),
    );
    fill(
      $("#why"),
      element("h3", {}, reason(card.reason), card.readable && like),
      element("p", {}, about.why),
      about.related.map(related),
      about.scores.length && [element("h2", {}, "Scores"), element("dl.scores", {}, about.scores.map(score))],
      element("h2", {}, "Record"),
      element(
        "dl",
        {},
        about.record.map(([name, text]) => [element("dt", {}, name), element("dd", {}, text)]),
      ),
    );
  }
}

function related({ title, picture, caption, about }) {
  const words = element("div", {}, element("p.caption", { dir: "auto" }, caption), element("p.hint", {}, about));
  const image = picture && element("img", { src: picture, alt: "" });
  return [element("h2", {}, title), element("div.related", {}, image, words)];
}

function score({ name, meaning, value, above }) {
  const meter = element("meter", { value: above, title: `Higher than ${Math.round(100 * above)}% of the pool` });
  return [element("dt", { title: meaning }, name), element("dd", {}, meter, rounded(value))];
}
