"use strict";
// Users' text goes into textContent and nowhere else.

const data = JSON.parse(document.getElementById("data").textContent);
const byId = (id) => document.getElementById(id);
const [view, chart, tip] = ["view", "chart", "tip"].map(byId);
const KINDS = {
  activity: "Activity", timer: "Timer", child: "Child workflow", wait: "Lock wait", hold: "Lock hold",
  operator: "Wait for an operator", direct: "Locked directly", grace: "Grace period",
  unserved: "Lock wait", drain: "Drained", absent: "Absent",
};
const BAD = new Set(["failed", "timed_out", "terminated"]);
// Browsers cannot lay out an element that is wider than a few million pixels.
const MAX_ZOOM = 2000;

const lanes = data.sections.flatMap((section) => section.lanes);
const endOf = (item) => item.ended || Math.max(data.now, item.began);
let [first, last] = [Infinity, -Infinity];
for (const item of lanes.flatMap((lane) => (lane.began ? [lane, ...lane.bars] : lane.bars))) {
  [first, last] = [Math.min(first, item.began), Math.max(last, endOf(item))];
}
// The timeline of a lock has a fixed window, which cuts the bars that reach outside it.
if (data.since) [first, last] = [data.since, data.now];
const length = Math.max(last - first, 0.001);
const percent = (seconds) => `${(100 * seconds) / length}%`;
const words = (text) => text.replaceAll("_", " ");
const isBad = (item) => Boolean(item.failure) || BAD.has(item.outcome ?? item.status);
const itemOf = new WeakMap();
let zoom = 1;

function add(parent, tag, className = "", text = "") {
  const element = parent.appendChild(document.createElement(tag));
  element.className = className;
  element.textContent = text;
  return element;
}

function duration(seconds, digits = 2) {
  const ms = Math.round(seconds * 1000);
  if (ms < 1000) return ms ? `${ms} ms` : "0";
  const parts = [
    [Math.floor(ms / 864e5), "d"],
    [Math.floor(ms / 36e5) % 24, "h"],
    [Math.floor(ms / 6e4) % 60, "min"],
    [Number(((ms % 6e4) / 1000).toFixed(digits)), "s"],
  ];
  return parts.filter(([n]) => n).map((part) => part.join(" ")).join(" ");
}

const clock = (seconds) => new Date(Math.round(seconds * 1000)).toISOString().replace("T", " ");

function place(element, item) {
  const began = Math.max(item.began, first);
  element.style.left = percent(began - first);
  element.style.width = percent(endOf(item) - began);
  itemOf.set(element, item);
}

// Packs a lane's bars into rows. Lock holds and waits go in the top rows, because the thread's other
// work happens during them. On a lock's own lane, the waits go below the holds.
function rowsOf(lane) {
  const onTop = (bar) => bar.kind === "hold" || (bar.kind === "wait" && lane.path !== "");
  const layers = data.since
    ? [lane.bars]
    : [lane.bars.filter(onTop), lane.bars.filter((bar) => !onTop(bar))];
  return layers.flatMap((bars) => {
    const rows = [];
    for (const bar of bars) {
      const free = rows.find((row) => endOf(row.at(-1)) <= bar.began + slack(row.at(-1), bar));
      if (free) free.push(bar);
      else rows.push([bar]);
    }
    return rows;
  });
}

// A bar of zero length would be hidden by another of its kind that begins at the same time, so the
// two must not share a row.
const slack = (a, b) => (a.ended === a.began && a.kind === b.kind && !data.since ? -1e-6 : 0);

// A lock's queues share one scale, so that the deepest lane is the one with the longest queue.
const isQueue = (lane) =>
  data.since && lane.status && lane.bars.every((bar) => ["wait", "unserved"].includes(bar.kind));
for (const lane of lanes) lane.rows = rowsOf(lane);
const deepestQueue = Math.max(0, ...lanes.filter(isQueue).map((lane) => lane.rows.length));
const pitchOf = (rows) => (rows <= 8 ? 20 : Math.max(Math.min(160 / rows, 10), data.since ? 0 : 0.5));

function drawBar(track, bar, top, height) {
  const element = add(track, "div", `bar ${bar.kind}`);
  element.classList.toggle("failed", isBad(bar));
  element.classList.toggle("cancelled", bar.outcome === "cancelled");
  element.classList.toggle("open", !bar.ended);
  element.tabIndex = 0;
  element.setAttribute("aria-label", `${KINDS[bar.kind]} ${bar.label}`);
  place(element, bar);
  bar.element = element;
  element.style.top = `${top}px`;
  element.style.height = `${height}px`;
  if (bar.filled < 1) element.style.opacity = 0.25 + 0.75 * bar.filled;
  if (bar.started !== null && endOf(bar) > bar.began) {
    const share = ((bar.started || endOf(bar)) - bar.began) / (endOf(bar) - bar.began);
    add(element, "div", "queued").style.width = `${100 * share}%`;
  }
  if (height > 12) add(element, "span", "", bar.label);
}

function drawLane(parent, lane, depth) {
  const element = add(parent, "div", isBad(lane) ? "lane bad" : "lane");
  const label = add(element, "div", "label");
  label.style.paddingLeft = `${16 + 12 * Math.min(depth, 8)}px`;
  if (lane.path) add(label, "span", "path", lane.path);
  add(label, "span", "name", lane.name);
  add(label, "span", "status", words(lane.status));
  itemOf.set(label, lane);
  const track = add(element, "div", "track");
  if (lane.began) place(add(track, "div", "life"), lane);
  if (lane.waits.length) {
    const wait = add(track, "div", "waiting", `waits for ${lane.waits.join("; ")}`);
    wait.style.right = percent(last - endOf(lane));
  }
  const rows = lane.rows;
  const pitch = pitchOf(isQueue(lane) ? deepestQueue : rows.length);
  const height = pitch === 20 ? 18 : Math.max(pitch - 1, 1);
  rows.forEach((row, n) => row.forEach((bar) => drawBar(track, bar, 4 + n * pitch, height)));
  element.style.height = `${Math.max(rows.length * pitch, 20) + 7}px`;
  if (isBad(lane) && lane.ended) {
    const mark = add(track, "div", "end failed", "!");
    mark.style.left = percent(lane.ended - first);
    mark.tabIndex = 0;
    itemOf.set(mark, lane);
  }
  lane.element = element;
  const texts = [lane, ...lane.bars].flatMap((x) => [x.path, x.name, x.label, x.failure]);
  lane.text = [...new Set(texts), ...lane.waits, ...(data.since ? lane.details : [])].join("\n").toLowerCase();
}

function drawSection(section) {
  section.element = add(chart, "section");
  const heading = add(add(section.element, "h2"), "span");
  add(heading, "bdi", "", section.title);
  add(heading, "small", "", section.subtitle);
  const depthOf = (lane) => lane.path.split(".").length;
  for (const lane of section.lanes) {
    drawLane(section.element, lane, depthOf(lane) - depthOf(section.lanes[0]));
  }
}

// Draws only the ticks that are in view, because there may be thousands.
function drawTicks() {
  const ticks = byId("ticks");
  const perPixel = length / ticks.clientWidth;
  const steps = [
    0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 15, 30, 60, 120, 300, 600,
    900, 1800, 3600, 7200, 10800, 21600, 43200,
  ];
  const least = 100 * perPixel;
  const step = steps.find((each) => each >= least) ?? Math.ceil(least / 86400) * 86400;
  const until = Math.min((view.scrollLeft + view.clientWidth) * perPixel, length - 30 * perPixel);
  ticks.replaceChildren();
  // On the clock, ticks fall on round times, and not at round distances from the start.
  const offset = data.since ? Math.ceil(first / step) * step - first : 0;
  const from = Math.max(Math.floor((view.scrollLeft * perPixel - offset) / step), 0);
  for (let n = from; offset + n * step <= until; n++) {
    const at = offset + n * step;
    const text = data.since ? clockTick(first + at, step) : duration(at, 3);
    add(ticks, "div", "tick", text).style.left = percent(at);
  }
}

function clockTick(seconds, step) {
  const text = clock(seconds);
  if (text.includes("00:00:00.000")) return text.slice(0, 10);
  return text.slice(11, step >= 60 ? 16 : step >= 1 ? 19 : 23);
}

// Puts the moment that is `share` of the way along the axis at `x` in the window.
function zoomTo(wanted, share, x) {
  zoom = Math.min(Math.max(wanted, 1), MAX_ZOOM);
  chart.style.setProperty("--zoom", zoom);
  const box = byId("ticks").getBoundingClientRect();
  view.scrollLeft += box.left + share * box.width - x;
  drawTicks();
}

const middle = () => (view.clientWidth + byId("axis").firstElementChild.offsetWidth) / 2;

function zoomBy(factor, x = middle()) {
  const box = byId("ticks").getBoundingClientRect();
  zoomTo(zoom * factor, (x - box.left) / box.width, x);
}

function itemAt(target) {
  while (target && !itemOf.has(target)) target = target.parentElement;
  return target && itemOf.get(target);
}

function showTip(item, x, y) {
  tip.hidden = !item;
  if (!item) return;
  tip.replaceChildren();
  const thread = item.path ? `Thread ${item.path} (${item.name})` : item.name;
  add(tip, "p", "", item.kind ? `${KINDS[item.kind]}: ${item.label}` : thread);
  if (item.began) {
    const took = `${duration(endOf(item) - item.began)}${item.ended ? "" : " so far"}`;
    const from = data.since ? `${clock(item.began).slice(0, 19)} UTC` : `+${duration(item.began - first)}`;
    const parts = [words(item.outcome ?? item.status), took, `from ${from}`];
    add(tip, "p", "", parts.filter(Boolean).join(", "));
  }
  if (item.started) add(tip, "p", "", `Started after ${duration(item.started - item.began)}`);
  if (item.failure) add(tip, "p", "error", item.failure);
  for (const wait of item.waits ?? []) add(tip, "p", "", `Waits for ${wait}`);
  for (const detail of item.details) add(tip, "p", "", detail);
  tip.style.left = tip.style.top = "0";
  const [width, height] = [tip.offsetWidth, tip.offsetHeight];
  tip.style.left = `${Math.max(Math.min(x + 12, innerWidth - width - 8), 0)}px`;
  tip.style.top = `${y + height + 24 > innerHeight ? Math.max(y - height - 12, 0) : y + 16}px`;
}

function filter() {
  const text = byId("filter").value.toLowerCase();
  for (const section of data.sections) {
    for (const lane of section.lanes) {
      const fine = !isBad(lane) && !lane.bars.some(isBad);
      lane.element.hidden = !lane.text.includes(text) || (byId("failures").checked && fine);
      if (data.since && !lane.element.hidden) dimOthers(lane, text);
    }
    section.element.hidden = section.lanes.every((lane) => lane.element.hidden);
  }
}

// A member's lane has many callers' bars, so showing the lane does not show which one was sought.
function dimOthers(lane, text) {
  const has = (each) => each.toLowerCase().includes(text);
  const wholeLane = [lane.name, ...lane.details].some(has);
  for (const bar of lane.bars) {
    bar.element.classList.toggle("dim", !wholeLane && !has(bar.label) && !has(bar.failure));
  }
}

function summarize() {
  const from = clock(first).slice(0, 19);
  if (data.since) return `${from} to ${clock(last).slice(0, 19)} UTC · ${duration(Math.round(length))}`;
  const threads = lanes.filter((lane) => lane.path);
  const activities = threads.flatMap((lane) => lane.bars).filter((bar) => bar.kind === "activity");
  const count = (n, one, many) => `${n.toLocaleString("en")} ${n === 1 ? one : many}`;
  const failed = threads.filter(isBad).length;
  return [
    `${from} UTC`,
    duration(length),
    count(threads.length, "thread", "threads") + (failed ? `, ${failed} failed` : ""),
    count(activities.length, "activity", "activities"),
  ].join(" · ");
}

document.body.classList.toggle("locks", Boolean(data.since));
document.title = byId("title").textContent = data.title;
byId("summary").textContent = summarize();
for (const note of data.notes) add(byId("notes"), "li", "", note);
data.sections.forEach(drawSection);
drawTicks();

byId("in").onclick = () => zoomBy(2);
byId("out").onclick = () => zoomBy(0.5);
byId("fit").onclick = () => zoomBy(0);
byId("filter").oninput = byId("failures").onchange = filter;
view.onscroll = window.onresize = drawTicks;
view.onmousemove = (event) => showTip(itemAt(event.target), event.clientX, event.clientY);
view.onmouseleave = () => showTip(null);
view.addEventListener("focusin", ({ target }) => {
  const box = target.getBoundingClientRect();
  if (target.matches(":focus-visible")) showTip(itemAt(target), Math.max(box.left, 0), box.bottom);
});
view.ondblclick = ({ target }) => {
  const item = itemAt(target);
  if (!item?.began) return;
  const span = endOf(item) - item.began;
  zoomTo((0.8 * length) / span, (item.began + span / 2 - first) / length, middle());
};
view.addEventListener("wheel", (event) => {
  if (!event.ctrlKey && !event.metaKey) return;
  event.preventDefault();
  zoomBy(Math.exp(-event.deltaY / 200), event.clientX);
}, { passive: false });
