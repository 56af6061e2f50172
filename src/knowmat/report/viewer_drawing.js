// The page's pictures. Each function returns an element.

// A value at the end of its scale may pass it, as the page's numbers are rounded.
const isBeyond = (value, limit) => Math.abs(value) > 1.001 * Math.abs(limit);

// Each "{}" in the text takes the next word.
const filled = (text, words) => words.reduce((done, word) => done.replace("{}", word), text);

// `describe` takes the pointer's place in the target, as fractions down and across.
function hover(target, describe) {
  const tip = $("#tip");
  target.onpointermove = (event) => {
    tip.textContent = describe(...placeIn(target, event));
    tip.hidden = false;
    tip.style.left = `${Math.min(event.clientX + 14, innerWidth - tip.offsetWidth - 20)}px`;
    tip.style.top = `${event.clientY + 14}px`;
  };
  target.onpointerleave = () => { tip.hidden = true; };
  return target;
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
function cells([down, across], values, limit) {
  const canvas = element("canvas", { width: 768, height: 768 });
  const pen = canvas.getContext("2d");
  const [ys, xs] = [down, across].map((edges) => edges.map((e) => Math.round(768 * e / edges.at(-1))));
  values.forEach((value, cell) => {
    const i = Math.floor(cell / (xs.length - 1)), j = cell % (xs.length - 1);
    pen.fillStyle = colour(value, limit);
    pen.fillRect(xs[j], ys[i], xs[j + 1] - xs[j], ys[i + 1] - ys[i]);
  });
  return canvas;
}

function map(view, values, limit) {
  const [down, across] = view.edges;
  const canvas = cells(view.edges, values, limit);
  if (view.smooth) canvas.style.filter = "blur(2px)";
  const frame = element("div", { className: "frame" }, canvas);
  const ratio = across.at(-1) / down.at(-1);
  frame.style.aspectRatio = view.backdrop && down.length > 2 ? ratio : clamp(ratio, 0.6, 3);
  if (view.backdrop) frame.prepend(element("img", { src: view.backdrop, alt: "" }));
  const span = (edges, at) => {
    const first = Math.round(edges[at]), last = Math.round(edges[at + 1]) - 1;
    return first < last ? `${first}–${last}` : `${first}`;
  };
  return hover(frame, (...place) => {
    const [i, j] = view.edges.map((edges, axis) => edges.findIndex((e) => e > place[axis] * edges.at(-1)) - 1);
    let where = down.length > 2 ? `y ${span(down, i)}, x ${span(across, j)}` : `position ${span(across, j)}`;
    if (view.rate) where = `${(across[j] / view.rate).toFixed(2)} s`;
    return `${where}: ${signed(values[i * (across.length - 1) + j])}`;
  });
}

function tokens(labels, values, limit) {
  const line = element("div", { className: "tokens" });
  labels.forEach((label, at) => {
    const token = element("span", {}, label || "·");
    token.style.background = colour(values[at], limit);
    token.style.color = Math.abs(values[at]) > settings.dark * limit ? "white" : "black";
    line.append(hover(token, () => `token ${at} “${label}”: ${signed(values[at])}`));
  });
  return line;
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
  line(startName, level, level, number(level), "black", "b");
  for (const [name, step] of entries) {
    line(name, level, level + step, signed(step), settings.bars[1 + Math.sign(step)], "span");
    level += step;
  }
  line(endName, level, level, number(level), "black", "b");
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
    svg.append(shape("line", { x1: x(current), x2: x(current), y1: top, y2: bottom, stroke: "#c9d7e8", "stroke-width": 7 }));
  }
  const key = element("p", { className: "note" }, `Dashed: ${goal}. A hollow dot is off the scale.`);
  lines.forEach(({ name, values }, order) => {
    const stroke = settings.lines[order];
    svg.append(shape("polyline", { points: values.map((v, at) => `${x(at)},${y(v)}`).join(" "), stroke, fill: "none" }));
    values.forEach((value, at) => {
      const fill = isBeyond(value, value < 0 ? low : high) ? "white" : stroke;
      svg.append(shape("circle", { cx: x(at), cy: y(value), r: 2.5, stroke, fill }));
    });
    key.append(element("br"), element("span", { style: `color: ${stroke}` }, `● ${name}`));
  });
  const nearest = (across) => clamp(Math.round((across * width - left) / step), 0, names.length - 1);
  svg.onclick = (event) => choose(nearest(placeIn(svg, event)[1]));
  hover(svg, (_, across) => {
    const at = nearest(across);
    return [names[at], ...lines.map((line) => `${line.name}: ${signed(line.values[at])}`)].join("\n");
  });
  return element("div", {}, svg, key);
}
