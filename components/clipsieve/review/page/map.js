// The map: a sample of the pool in grey, of the matches in colour, and of the target as rings. Dragging picks an area.

import { $ } from "./dom.js";
import { latest } from "./server.js";

const SHORTEST_DRAG = 0.015; // of the side; less is a click, which clears the area
const fetchPoints = latest("map");

export class PoolMap {
  #canvas = $("#map canvas");
  #layers = null;
  #here = null;
  #dragged = null;

  constructor(query, search) {
    this.query = query;
    const canvas = this.#canvas;
    const at = (event) => [event.offsetX / canvas.clientWidth, event.offsetY / canvas.clientHeight];
    canvas.onpointerdown = (event) => {
      if (!this.#layers) return;
      canvas.setPointerCapture(event.pointerId);
      this.#dragged = [...at(event), ...at(event)];
    };
    canvas.onpointermove = (event) => {
      if (!this.#dragged) return;
      this.#dragged.splice(2, 2, ...at(event));
      this.#draw();
    };
    canvas.onpointerup = () => {
      if (!this.#dragged) return;
      const [x0, y0, x1, y1] = this.#dragged;
      const area = [Math.min(x0, x1), Math.min(y0, y1), Math.max(x0, x1), Math.max(y0, y1)];
      query.area = Math.hypot(x1 - x0, y1 - y0) > SHORTEST_DRAG ? area : null;
      this.#dragged = null;
      search();
    };
    $("#enlarge").onclick = ({ target }) => {
      target.textContent = document.body.classList.toggle("large-map") ? "Shrink" : "Enlarge";
    };
    new ResizeObserver(() => this.#draw()).observe(canvas);
  }

  async show(search) {
    this.#layers = (await fetchPoints({ search })) ?? this.#layers;
    const rings = this.#layers?.target.length ? " Rings are the target." : "";
    $("#map-hint").textContent = `Similar pictures lie together.${rings} Drag to pick an area.`;
    this.#draw();
  }

  pointAt(point) {
    this.#here = point;
    this.#draw();
  }

  #draw() {
    if (!this.#layers) return;
    const canvas = this.#canvas;
    const side = (canvas.width = canvas.height = canvas.clientWidth * devicePixelRatio);
    const pen = canvas.getContext("2d");
    const circles = (points, radius, series, paint) => {
      canvas.className = series; // so that the stylesheet gives the colour
      pen.fillStyle = pen.strokeStyle = getComputedStyle(canvas).color;
      pen.beginPath();
      for (const [x, y] of points) {
        pen.moveTo(x * side + radius, y * side);
        pen.arc(x * side, y * side, radius, 0, 2 * Math.PI);
      }
      paint.call(pen);
    };
    const { pool, target, matches } = this.#layers;
    const dot = (side / 260) * (pool.length > 2000 ? 1 : 1.5);
    pen.lineWidth = devicePixelRatio;
    pen.globalAlpha = 0.22;
    circles(pool, dot, "pool", pen.fill);
    pen.globalAlpha = 0.7;
    circles(target, 1.6 * dot, "target", pen.stroke);
    pen.globalAlpha = 0.9;
    for (const { series, points } of matches) circles(points, dot, series, pen.fill);
    pen.lineWidth = 2 * devicePixelRatio;
    circles(this.#here ? [this.#here] : [], 6 * devicePixelRatio, "", pen.stroke);

    const [x0, y0, x1, y1] = (this.#dragged ?? this.query.area ?? []).map((share) => share * side);
    pen.lineWidth = devicePixelRatio;
    pen.strokeRect(x0, y0, x1 - x0, y1 - y0);
  }
}
