// What the reader has chosen, which the address keeps, and the page that follows from it.
// viewer.py describes the data.

const samples = document.querySelectorAll("script.sample");
let sample;
let row = 0; // The class, among the sample's.
let last = 0; // For an answer, the last of the chosen run that starts at `row`.
let other = null; // The class that is subtracted from it.
let offer = 0; // Those together, among the sample's offers. -1 for a run, which is summed here.
let depth = 0; // The view, among the sample's.
let isDragging = false; // The last step of the history is that of a drag which goes on.

function unpacked(packed) {
  if (Array.isArray(packed)) return packed;
  const bytes = Uint8Array.from(atob(packed.levels), (letter) => letter.charCodeAt(0));
  return Array.from(new Int16Array(bytes.buffer), (level) => level * packed.step);
}

// The chosen class's row, less the other's; or the sum of a run.
function chosen(rows) {
  const own = rows.slice(row, last + 1).map(unpacked).reduce((sum, next) => sum.map((value, at) => value + next[at]));
  if (other === null) return own;
  const theirs = unpacked(rows[other]);
  return own.map((value, at) => value - theirs[at]);
}

const denoised = (value) => (Math.abs(value) < sample.noise ? 0 : value);

// A text's first token soaks up attention, so it does not set the end of a scale.
const largest = (values, from = 0) => values.slice(from).reduce((most, value) => Math.max(most, Math.abs(value)), 0) || 1;
const limitOf = (view, values) => view.limits?.[offer] ?? largest(values, Number(view.kind === "tokens"));

function caption(at, inFull = false) {
  if (at < 0) return `logits that sum to ${number(chosen(sample.classes.map(({ logit }) => [logit]))[0])}`;
  const [, , numbers, short, full] = sample.offers[at];
  return numbers.map((value, place) => number(denoised(value)) + (inFull ? full : short)[place]).join("");
}

function chosenBars({ names, rows, choices, hasBias, ends }) {
  const values = chosen(rows);
  const top = () => [...values.keys()].sort((a, b) => Math.abs(values[b]) - Math.abs(values[a])).slice(0, choices[0][0].length);
  const [places, more, scale] = choices[offer] ?? [top(), [], largest(values)];
  const entries = [...places.map((at) => [names[at], values[at]]), ...more].map(([name, value]) => [name, denoised(value)]);
  return ends && offer >= 0 ? waterfall(entries, scale, ends) : bars(entries, scale, hasBias && offer >= 0);
}

const sampleAt = (index) => ({ ...JSON.parse(samples[index].textContent), index, group: samples[index].dataset.group });

function loadSample(index) {
  $("#sample").selectedIndex = index;
  sample = sampleAt(index);
  $("#previous").disabled = index === 0;
  $("#next").disabled = index === samples.length - 1;
  $("#facts").textContent = sample.facts;
  $("#remark").textContent = sample.remark;
  $("#sum").textContent = sample.sum;
  $("#picture").hidden = !sample.picture;
  if (sample.picture) $("#picture").src = sample.picture;
  $("main").className = sample.isAnswer ? "answered" : "";
  [$("#classified").hidden, $("#answered").hidden] = [sample.isAnswer, !sample.isAnswer];
  $("#classes").replaceChildren(...(sample.isAnswer ? [] : sample.classes).map((output, at) => element("label", {},
    element("input", { type: "radio", name: "class", autocomplete: "off", onchange: () => choose({ row: at }) }), " ",
    element("b", {}, output.name), element("em", {}, output.isLabel ? "true label" : ""),
    element("small", {}, caption(at)))));
  $("#classKeys").hidden = sample.isAnswer;
  if (sample.isAnswer) writeAnswer();
  $("#against").replaceChildren(
    new Option("nothing", ""), ...sample.compared.map((at) => new Option(sample.classes[at].name, at)));
  $("#comparing").hidden = sample.classes.length < 2;
  $("#depth").replaceChildren(...sample.views.map((view) => new Option(view.name)));
  $("#slider").max = sample.views.length - 1;
  $("#depths").hidden = sample.views.length === 1;
}

// What a sample opens at: a whole answer, or its first class.
function opening() {
  const depth = settings.columns ? sample.views.findIndex((view) => view.cut === 0) : 0;
  return { row: 0, last: sample.isAnswer ? sample.classes.length - 1 : 0, other: sample.against, depth };
}

function showSample(wanted) {
  const before = sample, index = clamp(wanted, 0, samples.length - 1);
  if (index === before.index) return;
  loadSample(index);
  if (sample.group === before.group) return choose({ row, last, depth: 0 }); // Another input of the same question.
  // The comparison follows its class to the next sample, if that sample has it.
  const kept = sample.compared.find((at) => sample.classes[at].index === before.classes[other]?.index);
  choose({ ...opening(), ...(settings.keepsClass && { row }), other: kept ?? sample.against, depth });
}

// Each choice is a step that Back undoes. All those of one drag make one step.
function choose(wanted, isDragged = false) {
  if (!isDragged) dropSelection();
  show(wanted);
  const state = { sample: sample.index, class: row, ...(last > row && { to: last }), against: other ?? "", depth };
  const address = `#${new URLSearchParams(state)}`;
  if (address === location.hash) return;
  history[isDragged && isDragging ? "replaceState" : "pushState"](null, "", address);
  isDragging = isDragged;
}

function followAddress() {
  isDragging = false;
  dropSelection();
  const asked = new URLSearchParams(location.hash.slice(1));
  const whole = (name) => (/^\d+$/.test(asked.get(name)) ? Number(asked.get(name)) : null);
  const index = clamp(whole("sample") ?? 0, 0, samples.length - 1);
  if (index !== sample?.index) loadSample(index);
  const first = whole("class");
  show(first === null ? opening() : { row: first, last: whole("to") ?? first, other: whole("against"), depth: whole("depth") ?? 0 });
}

function show(wanted) {
  ({ row = row, last = wanted.row ?? last, other = other, depth = depth } = wanted);
  row = clamp(row, 0, sample.classes.length - 1);
  last = sample.isAnswer ? clamp(last, row, sample.classes.length - 1) : row;
  depth = clamp(depth, 0, sample.views.length - 1);
  if (other === row || !sample.compared.includes(other)) other = null;
  offer = last > row ? -1 : sample.offers.findIndex(([own, theirs]) => own === row && theirs === other);
  let name = [row, other].filter((at) => at !== null).map((at) => sample.classes[at].name).join(" − ");
  if (sample.isAnswer) {
    name = markAnswer();
  } else {
    const button = $("#classes").querySelectorAll("input")[row];
    button.checked = true;
    if ($("#classes").contains(document.activeElement)) button.focus(); // Space would check the old one.
  }
  $("#against").value = other ?? "";
  for (const option of $("#against").options) option.disabled = option.value === `${row}`;
  $("#depth").selectedIndex = $("#slider").value = depth;
  $("#title").textContent = `${name}: ${caption(offer, true)}`;
  const place = $("#drawing").contains(document.activeElement) && document.activeElement.place();
  showView();
  showTokenGrid();
  showInside();
  if (place) $("#drawing [tabindex]")?.resume(place);
  showTip();
}

function showView() {
  const own = sample.views[depth];
  const view = own.kind ? own : { ...sample.views.find((view) => view.values), ...own };
  const sums = own.sums ? ` ${filled(own.sums.text, chosen(own.sums.rows).map(denoised).map(signed))}.` : "";
  $("#heading").textContent = `${view.heading}.${sums}`;
  $("#warning").textContent = own.warnings?.[offer] ?? "";
  const figure = $("#drawing");
  figure.className = view.kind === "map" && view.edges[0].length > 2 ? "map" : "";
  if (view.kind === "bars") return figure.replaceChildren(chosenBars(view));
  let values;
  if (view.kind === "passage") values = passageHeat(view);
  else values = own.rows || offer < 0 ? chosen(own.rows ?? own.values) : unpacked(own.values[offer]);
  const limit = limitOf(view, values);
  const drawn = view.kind === "map" ? map(view, values, limit) : tokens(view, values, limit);
  figure.replaceChildren(drawn, scale(limit, view.meaning));
  if (depth === 0 && view.kind === "tokens" && !sample.isAnswer) showOtherTexts(figure);
}

// Texts that the model reads together are shown together.
function showOtherTexts(figure) {
  const others = [...samples.keys()].filter((at) => at !== sample.index && samples[at].dataset.group === sample.group);
  const texts = others.map(sampleAt).filter(({ views: [view] }) => view.kind === "tokens" && view.values);
  if (texts.length) figure.prepend(element("h2", {}, sample.title));
  for (const { title, views: [view] } of texts) {
    const limit = view.limits[offer];
    figure.append(element("h2", {}, title), tokens(view, unpacked(view.values[offer]), limit), scale(limit, view.meaning));
  }
}

// A column for each token and a row for each depth. A passage needs the room for itself.
function showTokenGrid() {
  $("#grid").replaceChildren();
  if (!sample.grid || sample.views[depth].kind === "passage") return;
  const first = sample.views.findIndex((view) => view.cut === 0), cuts = sample.views.slice(first);
  const { labels, places } = cuts[0];
  const table = cuts.map((view) => chosen(view.rows)).map((values) => places.map((at) => values[at]));
  const limit = sample.grid.limits[offer] ?? Math.max(...table.map((values) => largest(values, 1)));
  const edges = [cuts, labels].map((items) => [...items.keys(), items.length]);
  const canvas = cells(edges, table.flat(), limit, Math.max(768, labels.length), 768);
  if (depth >= first) {
    const pen = canvas.getContext("2d"), height = canvas.height / cuts.length;
    pen.lineWidth = 3;
    pen.strokeRect(0, (depth - first) * height, canvas.width, height);
  }
  canvas.onclick = (event) => choose({ depth: first + Math.floor(placeIn(canvas, event)[0] * cuts.length) });
  described(canvas, (down, across) => {
    const i = Math.floor(down * cuts.length), j = Math.floor(across * labels.length);
    return `${cuts[i].name}, token ${places[j]} “${labels[j]}”: ${signed(table[i][j])}`;
  });
  const title = "Each token's contribution at each depth, from the input down";
  const every = Math.ceil(cuts.length / 14), fits = labels.length * 12 < 0.7 * $("#stage").offsetWidth;
  const rows = element("div", { className: "depths" }, ...cuts.map(({ name }, at) => element("span", {}, at % every ? "" : name)));
  rows.style.gridTemplateRows = `repeat(${cuts.length}, minmax(0, 1fr))`;
  const names = element("div", { className: "names" }, ...(fits ? labels : []).map((label) => element("span", {}, label)));
  $("#grid").append(
    element("h2", {}, title), element("div", { className: "table" }, rows, steppableGrid(canvas, title, edges), names),
    scale(limit, "contribution per token"));
}

function showInside() {
  const section = (title, ...content) => element("section", {}, element("h2", {}, title), ...content);
  const sections = sample.bars.map((own) => section(own.title, chosenBars(own), element("p", { className: "note" }, own.note)));
  if (sample.curves) {
    const lines = sample.curves.lines.map(({ name, rows }) => ({ name, values: chosen(rows).map(denoised) }));
    const all = [0, ...lines.flatMap(({ values }) => values)];
    const range = sample.curves.ranges[offer] ?? [Math.min(...all), Math.max(...all), lines[0].values.at(-1)];
    const goTo = (cut) => choose({ depth: sample.views.findLastIndex((view) => view.cut <= cut) });
    const isFlat = lines.every(({ values }) => values.every((value) => !denoised(value - lines[0].values[0])));
    const drawn = curves(sample.curves, lines, range, sample.views[depth].cut, goTo);
    if (!(isFlat && sample.isAnswer)) sections.unshift(section(sample.curves.title, drawn)); // With no biases it says nothing.
  }
  if (sample.checked) {
    const names = [0, sample.against].filter((at) => at !== null).map((at) => sample.classes[at].name);
    const title = `Real runs, for ${sample.isAnswer ? "the whole answer" : names.join(" − ")}`;
    sections.unshift(Object.assign(section(title, textTable(sample.checked)), { id: "checked" }));
  }
  $("#inside").replaceChildren(...sections);
}

// The class that is compared with is passed over, so that the comparison stays.
function stepClass(step) {
  const next = row + step === other ? row + 2 * step : row + step;
  if (next in sample.classes) choose({ row: next });
}

const keys = {
  ArrowLeft: () => showSample(sample.index - 1),
  ArrowRight: () => showSample(sample.index + 1),
  ArrowUp: () => stepClass(-1),
  ArrowDown: () => stepClass(1),
  "[": () => choose({ depth: depth - 1 }),
  "]": () => choose({ depth: depth + 1 }),
};
$("#previous").onclick = keys.ArrowLeft;
$("#next").onclick = keys.ArrowRight;
$("#sample").onchange = ({ target }) => showSample(target.selectedIndex);
$("#against").onchange = ({ target }) => choose({ other: target.value ? Number(target.value) : null });
$("#depth").onchange = ({ target }) => choose({ depth: target.selectedIndex });
$("#slider").oninput = ({ target }) => choose({ depth: Number(target.value) }, true);
document.onkeydown = (event) => {
  const isTheControls = event.key.startsWith("Arrow") && event.target.matches("select, #slider");
  const scrolls = sample.isAnswer && ["ArrowUp", "ArrowDown"].includes(event.key);
  if (event.key in keys && !isTheControls && !scrolls && !event.altKey && !event.metaKey) {
    event.preventDefault();
    keys[event.key]();
  }
};
document.onpointermove = pointAt;
document.onpointerdown = (event) => {
  isDragging = false;
  pointAt(event);
};
document.documentElement.onpointerleave = (event) => event.pointerType !== "touch" && pointAt(null);
onscroll = showTip;
onpopstate = followAddress;
followAddress();
