// What the reader has chosen, and the page that follows from it. viewer.py describes the data.

const samples = document.querySelectorAll("script.sample");
let sample;
let row = 0; // The class, among the sample's.
let other = null; // The class that is subtracted from it.
let offer = 0; // Those two together, among the sample's offers.
let depth = 0; // The view, among the sample's.

function unpacked(packed) {
  if (Array.isArray(packed)) return packed;
  const bytes = Uint8Array.from(atob(packed.levels), (letter) => letter.charCodeAt(0));
  return Array.from(new Int16Array(bytes.buffer), (level) => level * packed.step);
}

// The chosen class's row, less the other's.
function chosen(rows) {
  const own = unpacked(rows[row]);
  if (other === null) return own;
  const theirs = unpacked(rows[other]);
  return own.map((value, at) => value - theirs[at]);
}

function caption(at, inFull = false) {
  const [, , numbers, short, full] = sample.offers[at];
  return numbers.map((value, place) => number(value) + (inFull ? full : short)[place]).join("");
}

function chosenBars({ names, rows, choices, hasBias, ends }) {
  const values = chosen(rows), [places, more, scale] = choices[offer];
  const entries = [...places.map((at) => [names[at], values[at]]), ...more];
  return ends ? waterfall(entries, scale, ends) : bars(entries, scale, hasBias);
}

function showSample(wanted) {
  const index = $("#sample").selectedIndex = clamp(wanted, 0, samples.length - 1);
  const before = sample;
  sample = JSON.parse(samples[index].textContent);
  $("#previous").disabled = index === 0;
  $("#next").disabled = index === samples.length - 1;
  $("#facts").textContent = sample.facts;
  $("#remark").textContent = sample.remark;
  $("#sum").textContent = sample.sum;
  $("#picture").hidden = !sample.picture;
  if (sample.picture) $("#picture").src = sample.picture;
  $("#classes").replaceChildren(...sample.classes.map((output, at) => element("label", {},
    element("input", { type: "radio", name: "class", onchange: () => choose({ row: at }) }), " ",
    element("b", {}, output.name), element("em", {}, output.isLabel ? "true label" : ""),
    element("small", {}, caption(at)))));
  $("#against").replaceChildren(
    new Option("nothing", ""), ...sample.compared.map((at) => new Option(sample.classes[at].name, at)));
  $("#depth").replaceChildren(...sample.views.map((view) => new Option(view.name)));
  $("#slider").max = sample.views.length - 1;
  $("#depths").hidden = sample.views.length === 1;

  // The comparison follows its class to the next sample, if that sample has it.
  const kept = sample.compared.find((at) => sample.classes[at].index === before?.classes[other]?.index);
  const opening = settings.columns ? sample.views.findIndex((view) => view.cut === 0) : 0;
  choose({ other: kept ?? sample.against, depth: before ? depth : opening });
}

function choose(wanted) {
  ({ row = row, other = other, depth = depth } = wanted);
  row = clamp(row, 0, sample.classes.length - 1);
  depth = clamp(depth, 0, sample.views.length - 1);
  if (other === row) other = null;
  offer = sample.offers.findIndex(([own, theirs]) => own === row && theirs === other);
  $("#classes").querySelectorAll("input")[row].checked = true;
  $("#against").value = other ?? "";
  for (const option of $("#against").options) option.disabled = option.value === `${row}`;
  $("#depth").selectedIndex = $("#slider").value = depth;
  const names = [row, other].filter((at) => at !== null).map((at) => sample.classes[at].name);
  $("#title").textContent = `${names.join(" − ")}: ${caption(offer, true)}`;
  showView();
  showTokenGrid();
  showInside();
}

function showView() {
  const own = sample.views[depth];
  const view = own.kind ? own : { ...sample.views[0], ...own };
  const sums = own.sums ? ` ${filled(own.sums.text, chosen(own.sums.rows).map(signed))}.` : "";
  $("#heading").textContent = `${view.heading}.${sums}`;
  $("#warning").textContent = own.warnings?.[offer] ?? "";
  const figure = $("#drawing");
  figure.className = view.kind === "map" && view.edges[0].length > 2 ? "map" : "";
  if (view.kind === "bars") return figure.replaceChildren(chosenBars(view));
  const values = own.rows ? chosen(own.rows) : unpacked(own.values[offer]), limit = own.limits[offer];
  const drawn = view.kind === "map" ? map(view, values, limit) : tokens(view.labels, values, limit);
  figure.replaceChildren(drawn, scale(limit, view.meaning));
}

// A column for each token and a row for each depth.
function showTokenGrid() {
  const [heat, ...cuts] = sample.views;
  $("#grid").replaceChildren();
  if (!sample.grid) return;
  const table = cuts.map((view) => chosen(view.rows)), { labels } = heat;
  const limit = sample.grid.limits[offer];
  const canvas = cells([cuts, labels].map((items) => [...items.keys(), items.length]), table.flat(), limit);
  if (depth) {
    const pen = canvas.getContext("2d"), height = canvas.height / cuts.length;
    pen.lineWidth = 3;
    pen.strokeRect(0, (depth - 1) * height, canvas.width, height);
  }
  canvas.onclick = (event) => choose({ depth: 1 + Math.floor(placeIn(canvas, event)[0] * cuts.length) });
  hover(canvas, (down, across) => {
    const i = Math.floor(down * cuts.length), j = Math.floor(across * labels.length);
    return `${cuts[i].name}, token ${j} “${labels[j]}”: ${signed(table[i][j])}`;
  });
  const names = labels.length > 40 ? [] : labels.map((label) => element("span", {}, label));
  $("#grid").append(
    element("h2", {}, "Each token's contribution at each depth, from the input down"), canvas,
    element("div", { className: "names" }, ...names), scale(limit, "contribution per token"));
}

function showInside() {
  const section = (title, content) => element("section", {}, element("h2", {}, title), content);
  const sections = sample.bars.map((own) => section(own.title, chosenBars(own)));
  if (sample.curves) {
    const lines = sample.curves.lines.map(({ name, rows }) => ({ name, values: chosen(rows) }));
    const goTo = (cut) => choose({ depth: sample.views.findLastIndex((view) => view.cut <= cut) });
    const drawn = curves(sample.curves, lines, sample.curves.ranges[offer], sample.views[depth].cut, goTo);
    sections.unshift(section(sample.curves.title, drawn));
  }
  $("#inside").replaceChildren(...sections);
}

const keys = {
  ArrowLeft: () => showSample($("#sample").selectedIndex - 1),
  ArrowRight: () => showSample($("#sample").selectedIndex + 1),
  ArrowUp: () => choose({ row: row - 1 }),
  ArrowDown: () => choose({ row: row + 1 }),
  "[": () => choose({ depth: depth - 1 }),
  "]": () => choose({ depth: depth + 1 }),
};
$("#previous").onclick = keys.ArrowLeft;
$("#next").onclick = keys.ArrowRight;
$("#sample").onchange = ({ target }) => showSample(target.selectedIndex);
$("#against").onchange = ({ target }) => choose({ other: target.value ? Number(target.value) : null });
$("#depth").onchange = ({ target }) => choose({ depth: target.selectedIndex });
$("#slider").oninput = ({ target }) => choose({ depth: Number(target.value) });
document.onkeydown = (event) => {
  const isTheControls = event.key.startsWith("Arrow") && event.target.matches("select, #slider");
  if (event.key in keys && !isTheControls && !event.altKey && !event.metaKey) {
    event.preventDefault();
    keys[event.key]();
  }
};
showSample(0);
