// The page's pictures. Each function returns an element.

// A value at the end of its scale may pass it, as the page's numbers are rounded.
const isBeyond = (value, limit) => Math.abs(value) > 1.001 * Math.abs(limit);

// Each "{}" in the text takes the next word.
const filled = (text, words) => words.reduce((done, word) => done.replace("{}", word), text);

// Where the tip points: at the pointer, or at the cell that the keys have moved to.
let pointed = null;

// Shows the value that lies there now. Drawings give theirs by `describe(down, across)`.
function showTip() {
  const tip = $("#tip");
  let target = pointed && document.elementFromPoint(pointed.clientX, pointed.clientY);
  while (target && !target.describe) target = target.parentElement;
  tip.hidden = !target;
  if (!target) return;
  tip.textContent = target.describe(...placeIn(target, pointed));
  const { clientWidth, clientHeight } = document.documentElement;
  const isAbove = pointed.isTouch || pointed.clientY + 18 + tip.offsetHeight > clientHeight;
  const top = isAbove ? pointed.clientY - 24 - tip.offsetHeight : pointed.clientY + 14;
  tip.style.left = `${clamp(pointed.clientX + 14, 4, clientWidth - tip.offsetWidth - 4)}px`;
  tip.style.top = `${Math.max(4, top)}px`;
}

function pointAt(place) {
  pointed = place && { clientX: place.clientX, clientY: place.clientY, isTouch: place.pointerType === "touch" };
  showTip();
}

const described = (target, describe) => Object.assign(target, { describe });

// The arrow keys move through its cells while it has the focus. `middleOf` gives a cell's place.
function steppable(target, label, [down, across], middleOf) {
  let [i, j] = [0, 0];
  const show = () => {
    const mark = middleOf(i, j);
    if (mark.clientY < 0 || mark.clientY > innerHeight) scrollBy(0, mark.clientY - innerHeight / 2);
    pointAt(middleOf(i, j));
  };
  target.place = () => [(i + 0.5) / down, (j + 0.5) / across];
  target.resume = (place) => { // Where the keys were in the drawing that this one replaces.
    [i, j] = [Math.floor(place[0] * down), Math.floor(place[1] * across)];
    target.focus({ preventScroll: true });
  };
  target.tabIndex = 0;
  target.setAttribute("aria-label", `${label}. The arrow keys read its values.`);
  target.onfocus = () => target.matches(":focus-visible") && show();
  target.onblur = () => pointAt(null);
  target.onkeydown = (event) => {
    const step = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1] }[event.key];
    if (!step || event.altKey || (step[0] && down === 1)) return;
    event.preventDefault();
    event.stopPropagation();
    [i, j] = [clamp(i + step[0], 0, down - 1), clamp(j + step[1], 0, across - 1)];
    show();
  };
  return target;
}

// The same, for cells that lie between `edges`.
function steppableGrid(target, label, edges) {
  return steppable(target, label, edges.map((own) => own.length - 1), (...cell) => {
    const box = target.getBoundingClientRect();
    const [y, x] = edges.map((own, axis) => (own[cell[axis]] + own[cell[axis] + 1]) / 2 / own.at(-1));
    return { clientX: box.left + x * box.width, clientY: box.top + y * box.height };
  });
}

function placeIn(target, event) {
  const box = target.getBoundingClientRect();
  const fractions = [(event.clientY - box.top) / box.height, (event.clientX - box.left) / box.width];
  return fractions.map((fraction) => clamp(fraction, 0, 0.999999));
}

function scale(limit, meaning) {
  const ramp = element("div", { className: "ramp" });
  ramp.style.background = `linear-gradient(to right, ${settings.ramp.join()})`;
  const ends = [signed(-limit), meaning, signed(limit)].map((text) => element("span", {}, text));
  return element("div", { className: "scale" }, ramp, element("div", { className: "ends" }, ...ends));
}

// Cell (i, j) lies between down[i] and down[i + 1], and between across[j] and across[j + 1].
function cells([down, across], values, limit, width, height) {
  const canvas = element("canvas", { width, height });
  const pen = canvas.getContext("2d");
  const [ys, xs] = [[down, height], [across, width]].map(([edges, side]) => edges.map((e) => Math.round(side * e / edges.at(-1))));
  values.forEach((value, cell) => {
    const i = Math.floor(cell / (xs.length - 1)), j = cell % (xs.length - 1);
    pen.fillStyle = colour(value, limit);
    pen.fillRect(xs[j], ys[i], xs[j + 1] - xs[j], ys[i + 1] - ys[i]);
  });
  return canvas;
}

// All of it is in one canvas, so that saving the image gives what is on the screen.
function map(view, values, limit) {
  const [down, across] = view.edges, { frames } = view;
  const ratio = across.at(-1) / down.at(-1);
  const width = 768, height = Math.round(width / (view.backdrop && down.length > 2 ? ratio : clamp(ratio, 0.6, 3)));
  const canvas = element("canvas", { width, height }), pen = canvas.getContext("2d");
  const colours = cells(view.edges, values, limit, width, height);
  pen.drawImage(colours, 0, 0);
  if (view.smooth) {
    pen.filter = "blur(4px)";
    pen.drawImage(colours, 0, 0);
    pen.filter = "none";
  }
  pen.font = "20px system-ui, sans-serif";
  frames?.names.forEach((name, tile) => pen.fillText(name,
    4 + (tile % frames.across) * frames.pitch[1] * width / across.at(-1),
    20 + Math.floor(tile / frames.across) * frames.pitch[0] * height / down.at(-1)));
  if (view.backdrop) {
    const grey = element("img", { src: view.backdrop });
    pen.globalCompositeOperation = "multiply";
    const draw = () => pen.drawImage(grey, 0, 0, width, height);
    if (grey.complete) draw(); else grey.onload = draw;
  }
  const span = (edges, at, pitch = Infinity) => {
    const first = Math.round(edges[at]) % pitch, last = (Math.round(edges[at + 1]) - 1) % pitch;
    return first < last ? `${first}–${last}` : `${first}`;
  };
  const frame = described(element("div", { className: "frame" }, canvas), (...place) => {
    const [i, j] = view.edges.map((edges, axis) => edges.findIndex((e) => e > place[axis] * edges.at(-1)) - 1);
    let where = down.length > 2 ? `y ${span(down, i, frames?.pitch[0])}, x ${span(across, j, frames?.pitch[1])}` : `position ${span(across, j)}`;
    if (view.rate) where = `${(across[j] / view.rate).toFixed(2)} s`;
    if (frames) {
      const tile = Math.floor(down[i] / frames.pitch[0]) * frames.across + Math.floor(across[j] / frames.pitch[1]);
      where = `${frames.names[tile] ?? "no frame"}, ${where}`;
    }
    return `${where}: ${signed(values[i * (across.length - 1) + j])}`;
  });
  return steppableGrid(frame, view.heading, view.edges);
}

// As tokens, or as running text that is lit from behind. `places` are the labels' numbers among the tokens.
function tokens({ labels, places, kind }, values, limit) {
  const isPassage = kind === "passage";
  const spans = labels.map((label, number) => {
    const at = isPassage ? number : places[number];
    const token = element("span", {}, label || (isPassage ? "" : "·")), strength = Math.abs(values[at]) / limit;
    if (!isPassage || strength > 0.04) {
      token.style.background = colour(values[at], limit);
      token.style.color = strength > settings.dark ? "white" : "black";
    }
    return described(token, () => `${isPassage ? "" : `token ${at} `}“${label}”: ${signed(values[at])}`);
  });
  const line = element("div", { className: isPassage ? "passage" : "tokens", dir: "auto" }, ...spans);
  return steppable(line, "The text", [1, spans.length], (_, at) => {
    const box = [...spans[at].getClientRects()].at(-1);
    return { clientX: box.left + box.width / 2, clientY: box.top + box.height / 2 };
  });
}

function textTable([header, lines]) {
  const line = (tag) => (cells) => element("tr", {}, ...cells.map((cell) => element(tag, {}, cell)));
  return element("table", {}, line("th")(header), ...lines.map(line("td")));
}

// Each entry is a name and a value. The bias, if there is one, is last.
function bars(entries, limit, hasBias) {
  const table = element("div", { className: "bars" });
  for (const [at, [name, value]] of entries.entries()) {
    const width = 50 * clamp(value / limit, -1, 1);
    const bar = element("span", {}, isBeyond(value, limit) ? "//" : "");
    bar.style.cssText = `margin-left: ${50 + Math.min(width, 0)}%; width: ${Math.abs(width)}%`;
    bar.style.background = hasBias && at === entries.length - 1 ? settings.grey : settings.bars[1 + Math.sign(value)];
    table.append(
      element("span", { className: "name" }, name),
      element("span", { className: "track" }, bar),
      element("span", {}, signed(value)),
    );
  }
  return table;
}

// Each entry is a name and a step, which starts where the one before it ended.
function waterfall(entries, [low, high, start], [startName, endName]) {
  const table = element("div", { className: "bars waterfall" });
  const percent = (value) => 100 * (value - low) / (high - low);
  const line = (name, from, to, text, fill, tag) => {
    const bar = element("span");
    bar.style.marginLeft = `${percent(Math.min(from, to))}%`;
    bar.style.width = `${Math.abs(percent(to) - percent(from))}%`;
    bar.style.background = fill;
    table.append(
      element(tag, { className: "name" }, name),
      element("span", { className: "track" }, bar),
      element(tag, {}, text),
    );
  };
  let level = start;
  line(startName, level, level, number(level), "var(--ink)", "b");
  for (const [name, step] of entries) {
    line(name, level, level + step, signed(step), settings.bars[1 + Math.sign(step)], "span");
    level += step;
  }
  line(endName, level, level, number(level), "var(--ink)", "b");
  return table;
}

// Lines along the depth, with the `current` one marked. A click calls `choose` with a depth.
function curves({ names, goal }, lines, [low, high, end], current, choose) {
  const width = 360, height = 220, left = 44, top = 8, bottom = height - 20;
  const step = (width - left - 8) / (names.length - 1);
  const x = (at) => left + at * step;
  const y = (value) => bottom - (bottom - top) * (clamp(value, low, high) - low) / (high - low || 1);
  const level = (value, style) => shape("line", { x1: left, x2: width, y1: y(value), y2: y(value), ...style });
  const label = (text, x, y, anchor) => shape("text", { x, y, "text-anchor": anchor }, text);
  const svg = shape("svg", { viewBox: `0 0 ${width} ${height}`, role: "img" },
    level(0, { stroke: "#bbb" }), level(end, { stroke: "#888", "stroke-dasharray": 4 }),
    ...[low, high].map((edge) => label(number(edge), left - 6, y(edge) + 4, "end")),
    label(names[0], left, height - 3, "start"), label(names.at(-1), width, height - 3, "end"));
  if (current !== undefined) {
    svg.append(shape("line", { x1: x(current), x2: x(current), y1: top, y2: bottom, stroke: "var(--chosen)", "stroke-width": 7 }));
  }
  const key = element("p", { className: "note" }, `Dashed: ${goal}. A hollow dot is off the scale.`);
  lines.forEach(({ name, values }, order) => {
    const stroke = ["var(--ink)", "var(--mark)"][order];
    svg.append(shape("polyline", { points: values.map((v, at) => `${x(at)},${y(v)}`).join(" "), stroke, fill: "none" }));
    values.forEach((value, at) => {
      const fill = isBeyond(value, value < 0 ? low : high) ? "var(--paper)" : stroke;
      svg.append(shape("circle", { cx: x(at), cy: y(value), r: 2.5, stroke, fill }));
    });
    key.append(element("br"), element("span", { style: `color: ${stroke}` }, `● ${name}`));
  });
  const nearest = (across) => clamp(Math.round((across * width - left) / step), 0, names.length - 1);
  svg.onclick = (event) => choose(nearest(placeIn(svg, event)[1]));
  described(svg, (_, across) => {
    const at = nearest(across);
    return [names[at], ...lines.map((line) => `${line.name}: ${signed(line.values[at])}`)].join("\n");
  });
  steppable(svg, "The curves", [1, names.length], (_, at) => {
    const box = svg.getBoundingClientRect();
    return { clientX: box.left + box.width * x(at) / width, clientY: box.top + box.height / 2 };
  });
  return element("div", {}, svg, key);
}
