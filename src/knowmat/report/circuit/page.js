// The chosen size and node, which the address keeps, and what follows from them. See page.py.

const { nodes, sizes } = settings;
const edges = settings.edges.map(([rank, sender, receiver, port, effect]) => ({ rank, sender, receiver, port, effect }));
let stop = null; // The size, among `sizes`.
let chosen = null; // The node's number.

const signColour = (value) => settings.bars[1 + Math.sign(value)];

function curved(points) {
  return points.map(([x, y], at) => {
    if (!at) return `M${x},${y}`;
    const [before, middle] = [points[at - 1][0], (points[at - 1][1] + y) / 2];
    return `C${before},${middle} ${x},${middle} ${x},${y}`;
  }).join("");
}

function drawnEdge(points, rank) {
  const { sender, receiver, port, effect } = edges[rank];
  const words = `${nodes[sender].name} → ${nodes[receiver].name}${port && ` (${port})`}: ${signed(effect)}`;
  const style = { class: "edge", "data-rank": rank, stroke: signColour(effect), "stroke-width": settings.widths[rank] };
  return shape("path", { d: curved(points), ...style }, shape("title", {}, words));
}

function drawnNode([at, x, y, width]) {
  const { name, label, effect } = nodes[at], height = settings.boxHeight;
  const ink = Math.abs(effect) > settings.dark * settings.limit ? "#fff" : "#000";
  const made = shape("g", { class: "node", "data-node": at, tabindex: 0, role: "button", "aria-label": name },
    shape("title", {}, `${name}: ${signed(effect)}`),
    shape("rect", { x: x - width / 2, y: y - height / 2, width, height, rx: 4, fill: colour(effect, settings.limit) }),
    shape("text", { x, y: y + 4, fill: ink }, label));
  made.onclick = () => go(stop, chosen === at ? null : at);
  made.onkeydown = (event) => {
    if (event.key !== "Enter" && event.key !== " ") return;
    event.preventDefault();
    made.onclick();
  };
  return made;
}

function drawGraph() {
  const { size, drawn, verdict } = sizes[stop];
  const { width, height, left, boxes, paths, rows } = settings.layouts[drawn];
  $("#size").value = stop;
  $("#size").setAttribute("aria-valuetext", `${size} edges`);
  $("#verdict").textContent = verdict;
  $("#cut").textContent = drawn < size ? `Only the ${drawn} largest are drawn.` : "";
  $("#graph").setAttribute("viewBox", `${-left} 0 ${left + width} ${height}`);
  Object.assign($("#graph").style, { maxWidth: `${left + width}px`, minWidth: `${0.7 * (left + width)}px` });
  $("#graph").replaceChildren(
    ...rows.map(([y, label]) => shape("text", { class: "row", x: -left, y: y + 4 }, label)),
    ...paths.map(drawnEdge).reverse(), ...boxes.map(drawnNode));
}

function drawCurve() {
  const points = sizes.map((own, at) => ({ ...own, at })).filter(({ kept }) => kept !== null);
  if (!points.length) return;
  const all = points.map(({ kept }) => kept), [low, high] = [Math.min(0, ...all), Math.max(1, ...all)];
  const [least, most] = [points[0], points.at(-1)].map(({ size }) => Math.log10(size));
  const x = (size) => 44 + 280 * (Math.log10(size) - least) / (most - least || 1);
  const y = (kept) => 120 - 110 * (kept - low) / (high - low);
  const levels = [0, 0.5, 1].flatMap((kept) => [
    shape("line", { x1: 40, x2: 330, y1: y(kept), y2: y(kept), stroke: "var(--line)" }),
    shape("text", { x: 36, y: y(kept) + 4, "text-anchor": "end" }, `${100 * kept}%`)]);
  const powers = [...Array(Math.floor(most) + 1).keys()].filter((power) => power >= least);
  const ticks = powers.map((power) =>
    shape("text", { x: x(10 ** power), y: 142, "text-anchor": "middle" }, (10 ** power).toLocaleString("en")));
  const line = points.map(({ size, kept }) => `${x(size)},${y(kept)}`).join(" ");
  const dots = points.map(({ size, kept, verdict, at }) => Object.assign(
    shape("circle", { cx: x(size), cy: y(kept), r: at === stop ? 5 : 2.5, class: at === stop ? "chosen" : "" }, shape("title", {}, verdict)),
    { onclick: () => go(at, chosen) }));
  $("#curve").replaceChildren(...levels, ...ticks, shape("text", { x: 0, y: 142 }, "edges"),
    shape("polyline", { points: line, fill: "none", stroke: "var(--ink)" }), ...dots);
}

// The largest edges that have the chosen node at `end`, by their `other` end.
function listOf(title, end, other) {
  const own = edges.filter((edge) => edge[end] === chosen).slice(0, settings.listed);
  if (!own.length) return [];
  const rows = own.map((edge) => {
    const bar = element("i");
    Object.assign(bar.style, { background: signColour(edge.effect), width: `${100 * Math.abs(edge.effect / own[0].effect)}%` });
    const link = element("button", { onclick: () => go(stop, edge[other]) }, nodes[edge[other]].name);
    const cells = [link, edge.port, signed(edge.effect), bar].map((cell) => element("td", {}, cell));
    return element("tr", { className: edge.rank < sizes[stop].size ? "" : "patched" }, ...cells);
  });
  return [element("h3", {}, title), element("table", { id: `${other}s` }, ...rows)];
}

function showNode() {
  $("#node").value = chosen ?? "";
  const touching = edges.slice(0, sizes[stop].drawn).filter((edge) => [edge.sender, edge.receiver].includes(chosen));
  const near = new Set([chosen, ...touching.flatMap((edge) => [edge.sender, edge.receiver])]);
  for (const path of document.querySelectorAll(".edge")) {
    path.classList.toggle("faint", chosen !== null && !touching.includes(edges[path.dataset.rank]));
  }
  for (const box of document.querySelectorAll(".node")) {
    box.classList.toggle("faint", chosen !== null && !near.has(Number(box.dataset.node)));
    box.classList.toggle("chosen", Number(box.dataset.node) === chosen);
  }
  const note = (text) => element("p", { className: "note" }, text);
  if (chosen === null) return $("#detail").replaceChildren(note("Choose a node here, or in the graph."));
  const { effect, low, high } = nodes[chosen];
  const interval = low === null ? "" : ` (95% interval ${number(low)} to ${number(high)})`;
  $("#detail").replaceChildren(
    note(`${signed(effect)} of the change passes through it${interval}. Edges in italics are outside the circuit of this size.`),
    ...listOf("Its largest senders", "receiver", "sender"), ...listOf("Its largest receivers", "sender", "receiver"));
}

function followAddress() {
  const asked = new URLSearchParams(location.hash.slice(1)), before = stop;
  const [size, node] = [sizes.findIndex(({ size }) => `${size}` === asked.get("edges")), nodes.findIndex(({ name }) => name === asked.get("node"))];
  [stop, chosen] = [size < 0 ? settings.first : size, node < 0 ? null : node];
  if (stop !== before) {
    drawGraph();
    drawCurve();
  }
  showNode();
}

// Another node is a step that Back undoes. Another size is not, since a slider passes many.
function go(size, node) {
  const address = `#${new URLSearchParams({ edges: sizes[size].size, ...(node === null ? {} : { node: nodes[node].name }) })}`;
  history[node === chosen ? "replaceState" : "pushState"](null, "", address);
  followAddress();
}

const byEffect = [...nodes.keys()].sort((a, b) => Math.abs(nodes[b].effect) - Math.abs(nodes[a].effect));
$("#node").append(new Option("no node", ""), ...byEffect.map((at) => new Option(`${nodes[at].name}  ${signed(nodes[at].effect)}`, at)));
$("#node").onchange = ({ target }) => go(stop, target.value ? Number(target.value) : null);
$("#size").max = sizes.length - 1;
$("#size").oninput = ({ target }) => go(Number(target.value), chosen);
addEventListener("keydown", (event) => event.key === "Escape" && go(stop, null));
onpopstate = followAddress;
followAddress();
