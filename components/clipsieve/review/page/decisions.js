// Sends decisions to the server in the order that they were made, and keeps this tab's history for undo.

import { $, pairs, toast } from "./dom.js";
import { call } from "./server.js";

const DONE = { keep: "Kept", drop: "Dropped", clear: "Cleared", caption: "Changed the caption of", note: "Noted" };

export class Decisions {
  #queue = Promise.resolve();
  #waiting = 0;
  #history = JSON.parse(sessionStorage.getItem(location.pathname) ?? "[]"); // it outlives a reload

  /** `onSaved` is called after each change of the file. */
  constructor(onSaved) {
    this.onSaved = onSaved;
    $("#undo").disabled = !this.#history.length;
    addEventListener("beforeunload", (event) => this.#waiting && event.preventDefault());
  }

  /** `change` is as the server's `Change` describes it. */
  make(rows, change) {
    return this.#save(async () => {
      const { edit, changed, passed_over } = await call("decide", { rows, change });
      if (changed) this.#history.push(edit);
      if (rows.length > 1 || passed_over) toast(`${DONE[change.kind]} ${pairs(changed)}. ${passed_over}`);
    });
  }

  undo() {
    return this.#save(async () => {
      if (!this.#history.length) return;
      const { changed, passed_over } = await call("undo", { edit: this.#history.at(-1) });
      this.#history.pop();
      toast(`Undone for ${pairs(changed)}. ${passed_over}`);
    });
  }

  /** Resolves to whether it worked. */
  #save(work) {
    this.#waiting++;
    status("Saving…");
    return (this.#queue = this.#queue.then(() => this.#attempt(work)));
  }

  async #attempt(work) {
    let saved = true;
    try {
      await work();
    } catch (error) {
      saved = false;
      toast(`Not saved. ${error.message}`, { failed: true });
    }
    sessionStorage.setItem(location.pathname, JSON.stringify(this.#history));
    $("#undo").disabled = !this.#history.length;
    if (!--this.#waiting) status(saved ? "Saved" : "Not saved");
    this.onSaved();
    return saved;
  }
}

function status(text) {
  Object.assign($("#saved"), { textContent: text, className: text === "Not saved" ? "failed" : "" });
}
