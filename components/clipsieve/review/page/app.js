// Joins the parts of the page, and gives the keys and the buttons their work.

import { Decisions } from "./decisions.js";
import { Details } from "./details.js";
import { $, element, fill, pairs, toast } from "./dom.js";
import { Filters } from "./filters.js";
import { Grid } from "./grid.js";
import { PoolMap } from "./map.js";
import { call, latest } from "./server.js";

const POLL_MILLISECONDS = 2000;
const PLACEHOLDERS = { words: "Search captions, origins and uids", meaning: "Describe a picture, then press Enter" };

addEventListener("unhandledrejection", ({ reason }) => toast(reason.message, { failed: true }));

const run = await call("run");
const query = { reasons: [], decided: [], columns: {} };
const grid = new Grid(() => details.draw());
const filters = new Filters(run, query, search);
const map = new PoolMap(query, search);
const decisions = new Decisions(catchUp);
const details = new Details(grid, map, decisions, showLike);
const [find, fetchState] = [latest("find"), latest("state")];
let found, state;

// Searching

async function search() {
  $("main").ariaBusy = true;
  const answer = await find({ query }).finally(() => ($("main").ariaBusy = false));
  if (!answer) return;
  found = answer;
  const nearest = query.meaning || query.like != null;
  $("#total").textContent = nearest ? `The nearest ${pairs(found.total)}` : pairs(found.total);
  $("#order").hidden = nearest;
  fill($("#chips"), chip("like", "Like one picture"), chip("area", "An area of the map"));
  filters.count(found.counts);
  grid.show(found);
  if (state?.ready) map.show(found.search);
}

function chip(key, label) {
  const onclick = () => searchWith({ [key]: null });
  return query[key] != null && element("button.chip", { onclick, title: "Remove" }, label, " ✕");
}

const searchWith = (change) => Object.assign(query, change) && search();

function showLike(card) {
  if (!card?.readable) return;
  $("#search").text.value = "";
  searchWith({ like: card.row, words: "", meaning: "" });
}

function searchText() {
  const { text, by } = $("#search");
  text.placeholder = PLACEHOLDERS[by.value];
  searchWith({ words: "", meaning: "", like: null, [by.value]: text.value.trim() });
}

let typing;
$("#search").oninput = ({ target }) => {
  const { text, by } = $("#search");
  clearTimeout(typing);
  if (target !== text || by.value === "words" || !text.value) typing = setTimeout(searchText, 200);
};
$("#search").onsubmit = (event) => {
  event.preventDefault();
  clearTimeout(typing);
  document.activeElement.blur();
  searchText();
};
$("#order").onchange = ({ target }) => searchWith(run.orders[target.selectedIndex].query);

// Deciding

function decide(kind) {
  if (!grid.rows.length || $(`#${kind}`).disabled) return;
  decisions.make(grid.rows, { kind });
  if (grid.selected.size) grid.select([]);
  else if (kind !== "clear") grid.moveTo(grid.cursor + 1);
}

for (const kind of ["keep", "drop", "clear"]) $(`#${kind}`).onclick = () => decide(kind);
$("#undo").onclick = () => decisions.undo();

/** Learns of decisions from this tab or any other, and of the map once it is ready. */
async function catchUp() {
  const [before, now] = [state, await fetchState()];
  if (!now) return;
  state = now;
  filters.count(state.counts);
  if (!state.ready) $("#map-hint").textContent = state.progress;
  else if (!before?.ready) map.show(found.search);
  if (state.stamp !== before?.stamp) await grid.refresh();
}

// The keyboard

const KEYS = {
  arrowleft: (event) => move(-1, event),
  arrowright: (event) => move(1, event),
  arrowup: (event) => move(-grid.columns, event),
  arrowdown: (event) => move(grid.columns, event),
  " ": () => grid.toggle(),
  a: () => grid.selectAll(),
  escape: () => grid.select([]),
  k: () => decide("keep"),
  d: () => decide("drop"),
  c: () => decide("clear"),
  e: () => $("#caption").focus(),
  z: () => decisions.undo(),
  m: () => showLike(grid.current),
  "/": () => $("#search").text.select(),
  "?": () => $("#help").togglePopover(),
};

const move = (steps, event) => grid.moveTo(grid.cursor + steps, { extend: event.shiftKey });

addEventListener("keydown", (event) => {
  const [key, field] = [event.key.toLowerCase(), event.target];
  if (field.matches("textarea, select, input:not([type=checkbox], [type=radio], [type=range])")) {
    if (key === "escape" || (key === "enter" && field.id === "note")) field.blur();
    return;
  }
  const forBrowser = event.altKey || ((event.ctrlKey || event.metaKey) && !"az".includes(key));
  const forControl = field.matches("button, input") && /^( |arrow)/.test(key);
  if (!(key in KEYS) || forBrowser || forControl) return;
  if (key !== "escape") event.preventDefault();
  if (!(event.repeat && "kdc".includes(key))) KEYS[key](event); // a key that is held must not decide unseen pairs
});

// After the mouse has used a control, the keys belong to the grid again.
addEventListener("pointerup", () => setTimeout(() => $(":is(button, [type=checkbox], [type=range]):focus")?.blur()));
$("#order").addEventListener("change", ({ target }) => target.blur());

// The start

$("#subject").textContent = $("#subject").title = run.subject;
$("#file").textContent = run.file;
Object.assign($("#notice"), { textContent: run.notice, hidden: !run.notice });
$("#search").text.placeholder = PLACEHOLDERS.words;
$("#select-all").onclick = () => grid.selectAll();
$("#size").oninput = ({ target }) => $("#grid").style.setProperty("--side", `${target.value}px`);
fill(
  $("#order"),
  run.orders.map(({ label }) => element("option", {}, label)),
);
document.body.classList.toggle("no-pictures", !run.has_pictures);
await search();
await catchUp();
setInterval(() => document.hidden || catchUp(), POLL_MILLISECONDS);
