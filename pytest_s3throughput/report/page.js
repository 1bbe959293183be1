// The page is whole without this script, which adds the controls of its tables and flame graphs.
"use strict";

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function searchField(label) {
  const field = element("input", { type: "search", placeholder: label });
  field.setAttribute("aria-label", label);
  return field;
}

function hasWords(text, query) {
  const lower = text.toLowerCase();
  return query.toLowerCase().split(/\s+/).every((word) => lower.includes(word));
}

// Tables. A cell with data-number holds a number, and any other holds text.

function valueOf(cell) {
  const { number, text } = cell.dataset;
  if (number !== undefined) return number === "" ? null : Number(number);
  return text ?? cell.textContent.trim();
}

const collator = new Intl.Collator("en", { numeric: true });

function sortBy(table, heading) {
  const sign = heading.getAttribute("aria-sort") === "ascending" ? -1 : 1;
  for (const other of heading.parentNode.cells) other.removeAttribute("aria-sort");
  heading.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
  const rows = [...table.tBodies[0].rows].sort((first, second) => {
    const a = valueOf(first.cells[heading.cellIndex]);
    const b = valueOf(second.cells[heading.cellIndex]);
    if (a === null || b === null) return (a === null) - (b === null); // What is missing comes last.
    return sign * (typeof a === "number" ? a - b : collator.compare(a, b));
  });
  table.tBodies[0].append(...rows);
}

function csvField(value) {
  if (typeof value !== "string") return String(value ?? "");
  // A spreadsheet runs a cell that begins like a formula, even a quoted one, but not after an
  // apostrophe. In some locales it also begins a new cell after a semicolon.
  const inert = value.replace(/(^|[;\t\r\n])(?=[\s"]*[=+\-@＝＋－＠])/g, "$1'");
  return `"${inert.replaceAll('"', '""')}"`;
}

function download(table) {
  const rows = [...table.rows].filter((row) => !row.hidden);
  const lines = rows.map((row) => [...row.cells].map(valueOf).map(csvField).join(",") + "\r\n");
  // Without the byte order mark, Excel does not read the file as UTF-8.
  const href = URL.createObjectURL(new Blob(["\ufeff", ...lines], { type: "text/csv" }));
  element("a", { href, download: `${table.dataset.name}.csv` }).click();
}

function addTableControls(table) {
  for (const heading of table.tHead.rows[0].cells) {
    const button = element("button", { type: "button" }, ...heading.childNodes);
    heading.append(button);
    heading.addEventListener("click", () => sortBy(table, heading));
  }
  const rows = [...table.tBodies[0].rows];
  const filter = searchField("Filter rows");
  const count = element("output", { className: "quiet" });
  filter.addEventListener("input", () => {
    for (const row of rows) {
      const shown = [...row.cells].filter((cell) => !cell.hidden);
      row.hidden = !hasWords(shown.map((cell) => cell.textContent).join(" "), filter.value);
    }
    const left = rows.filter((row) => !row.hidden).length;
    count.value = filter.value ? `${left} of ${rows.length} rows` : "";
  });
  filter.hidden = rows.length < 2;
  const save = element("button", { type: "button", onclick: () => download(table) }, "Download CSV");
  table.parentNode.before(element("div", { className: "tools" }, filter, save, count));
}

// Flame graphs. Each .call holds a .frame, and then the .calls beneath it.

const NEIGHBOURS = {
  ArrowUp: (call) => call.parentNode.closest(".call"),
  ArrowDown: (call) => {
    const beneath = [...call.querySelectorAll(":scope > .calls > .call")];
    return beneath.sort((a, b) => b.offsetWidth - a.offsetWidth)[0];
  },
  ArrowLeft: (call) => call.previousElementSibling,
  ArrowRight: (call) => call.nextElementSibling,
};
const LEGIBLE_PIXELS = 120; // A narrower frame shows too little of its name.

function unzoom(root) {
  for (const zoomed of root.querySelectorAll(".zoomed")) zoomed.classList.remove("zoomed");
}

function zoomTo(frame) {
  const flame = frame.closest(".flame");
  unzoom(flame);
  for (let box = frame.parentNode; box !== flame; box = box.parentNode) {
    if (box.matches(".call") || box.parentNode === flame) box.classList.add("zoomed");
  }
}

function bringIntoSight(frame) {
  if (frame.offsetWidth < LEGIBLE_PIXELS) zoomTo(frame);
  frame.scrollIntoView({ block: "nearest" });
}

function addFlameControls(group) {
  const frames = [...group.querySelectorAll(".frame")];
  const selection = element("p", { className: "selection", ariaLive: "polite" });
  selection.textContent =
    "Click or tap a frame to zoom in. The arrow keys move, Enter zooms in, and Escape zooms out.";
  const describe = (frame) => (selection.textContent = frame.title);

  // Each graph is one stop for the Tab key, which returns to the frame that was last used.
  function enter(frame) {
    for (const other of frame.closest(".flame").querySelectorAll(".frame")) other.tabIndex = -1;
    frame.tabIndex = 0;
  }
  for (const flame of group.querySelectorAll(".flame")) enter(flame.querySelector(".frame"));

  for (const frame of frames) {
    frame.addEventListener("mousemove", () => describe(frame));
    frame.addEventListener("focus", () => {
      enter(frame);
      describe(frame);
    });
    frame.addEventListener("click", () => {
      zoomTo(frame);
      frame.focus(); // Safari does not focus a button that is clicked.
    });
    frame.addEventListener("keydown", (event) => {
      if (event.key === "Escape") unzoom(group);
      if (!(event.key in NEIGHBOURS) || event.altKey || event.metaKey) return;
      event.preventDefault();
      const next = NEIGHBOURS[event.key](frame.parentNode)?.firstElementChild;
      if (next && !next.offsetParent) zoomTo(next); // The zoom has hidden it.
      next?.focus();
    });
  }

  const search = searchField("Search functions, files and calls");
  const count = element("output", { className: "quiet" });
  const next = element("button", { type: "button", disabled: true }, "Next");
  let matches = [];
  let current = -1;
  search.addEventListener("input", () => {
    const query = search.value.trim();
    matches = query ? frames.filter((frame) => hasWords(frame.title, query)) : [];
    current = -1;
    unzoom(group);
    for (const frame of frames) frame.classList.toggle("match", matches.includes(frame));
    next.disabled = !matches.length;
    count.value = query ? `${matches.length} of ${frames.length} frames` : "";
  });
  next.addEventListener("click", () => {
    current = (current + 1) % matches.length;
    const frame = matches[current];
    zoomTo(frame);
    bringIntoSight(frame);
    enter(frame);
    describe(frame);
    count.value = `match ${current + 1} of ${matches.length}`;
  });
  search.addEventListener("keydown", (event) => event.key === "Enter" && next.click());
  const reset = element("button", { type: "button", onclick: () => unzoom(group) }, "Zoom out");
  group.prepend(element("div", { className: "tools" }, search, next, reset, count));
  group.querySelector(".graphs").append(selection);
}

// A link may lead into a part that is folded, or to the blamed frame of a close-up.
function follow(event) {
  const link = event.currentTarget;
  const target = document.getElementById(link.hash.slice(1));
  const folded = target.closest("details");
  if (folded) folded.open = true;
  if (!link.matches(".to-blamed")) return;
  event.preventDefault();
  unzoom(target);
  const blamed = [...target.querySelectorAll(".blamed > .frame")];
  const frame = blamed.sort((a, b) => b.offsetWidth - a.offsetWidth)[0];
  bringIntoSight(frame);
  frame.scrollIntoView({ block: "center" });
  frame.focus();
}

document.querySelectorAll("table[data-name]").forEach(addTableControls);
document.querySelectorAll(".flames").forEach(addFlameControls);
for (const link of document.querySelectorAll("a[href^='#']")) link.addEventListener("click", follow);

// Nothing can be unfolded on paper.
let unfolded = [];
addEventListener("beforeprint", () => {
  unfolded = [...document.querySelectorAll("details:not([open])")];
  for (const part of unfolded) part.open = true;
});
addEventListener("afterprint", () => {
  for (const part of unfolded) part.open = false;
});
