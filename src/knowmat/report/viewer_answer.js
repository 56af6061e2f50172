// An answer as text, whose words the reader picks, and the sources of those.

const isWhole = () => row === 0 && last === sample.classes.length - 1;

// The first and the last class of the word that holds this one.
function wordAt(at) {
  const { classes } = sample, letter = "[\\p{L}\\p{N}](?<![\\p{Script=Han}\\p{Script=Hiragana}\\p{Script=Katakana}])";
  const goesOn = (next) => !classes[next - 1].name || (!/\s/.test(classes[next].name)
    && new RegExp(`${letter}$`, "u").test(classes[next - 1].name) && new RegExp(`^${letter}`, "u").test(classes[next].name));
  let [first, end] = [at, at];
  while (first > 0 && goesOn(first)) first -= 1;
  while (end + 1 < classes.length && goesOn(end + 1)) end += 1;
  return [first, end];
}

let anchor = 0; // The end of the chosen words that stays while Shift is held.

function dropSelection() {
  if ($("#answer").contains(getSelection().anchorNode)) getSelection().removeAllRanges();
}

function chooseWords(from, to) {
  anchor = from;
  choose({ row: wordAt(Math.min(from, to))[0], last: wordAt(Math.max(from, to))[1] });
}

function writeAnswer() {
  const spans = sample.classes.map(({ name }) => element("span", {}, name));
  $("#answer").replaceChildren(...spans);
  const selected = () => {
    const selection = getSelection();
    if (selection.isCollapsed || !$("#answer").contains(selection.anchorNode)) return [];
    const range = selection.getRangeAt(0), text = (span) => span.firstChild;
    const touches = (span) => range.intersectsNode(span) && !(range.endContainer === text(span) && range.endOffset === 0)
      && !(range.startContainer === text(span) && range.startOffset === span.textContent.length);
    return [...spans.keys()].filter((at) => touches(spans[at]));
  };
  document.onselectionchange = () => {
    const run = selected();
    if (run.length) choose({ row: wordAt(run[0])[0], last: wordAt(run.at(-1))[1] }, true);
  };
  $("#answer").onpointerdown = ({ shiftKey }) => shiftKey || dropSelection();
  $("#answer").onclick = ({ target, shiftKey }) => {
    const at = spans.indexOf(target);
    if (at >= 0 && !selected().length) chooseWords(shiftKey ? row : at, at);
  };
  $("#answer").onkeydown = (event) => {
    const step = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    if (event.key === "Escape") $("#whole").click();
    if (!step || event.altKey) return;
    event.preventDefault();
    event.stopPropagation();
    if (isWhole()) return chooseWords(...Array(2).fill(step > 0 ? 0 : last));
    const stays = anchor > wordAt(row)[1] && anchor <= last ? last : row;
    const moves = event.shiftKey ? wordAt(stays === row ? last : row) : [row, last];
    const next = clamp(moves[step > 0 ? 1 : 0] + step, 0, spans.length - 1);
    chooseWords(event.shiftKey ? stays : next, next);
  };
  $("#whole").onclick = () => choose({ row: 0, last: spans.length - 1 });
}

const total = (values) => values.reduce((sum, value) => sum + value, 0);
const raising = (values) => values.map((value) => Math.max(value, 0));

function asShares(values) {
  const size = Math.max(total(raising(values)), total(raising(values)) - total(values)) || 1;
  return values.map((value) => value / size);
}

// As `routed_heat` in explain/sources.py: credit on earlier words goes on to their sources.
function routedHeat({ rows, inputs, written, starts }) {
  const own = asShares(chosen(rows)), earlier = raising(chosen(written).slice(0, starts[row]));
  if (!total(earlier)) return own;
  const theirs = own.map(() => 0);
  rows.slice(0, row).forEach((packed, at) => {
    const weight = total(earlier.slice(starts[at], starts[at + 1])) / (starts[at + 1] - starts[at]);
    unpacked(packed).forEach((value, token) => { theirs[token] += weight * value; });
  });
  const share = total(earlier) / (total(earlier) + total(raising(chosen(inputs))));
  return asShares(theirs).map((value, at) => share * value + (1 - share) * own[at]);
}

// For each run of the passage. A character may take several tokens.
function passageHeat(passage) {
  const heat = passage.labels.map(() => 0);
  (isWhole() ? unpacked(passage.whole) : routedHeat(passage)).forEach((value, token) => { heat[passage.runs[token]] += value; });
  return heat;
}

// Marks the chosen words, lists their sources, and returns their name.
function markAnswer() {
  [...$("#answer").children].forEach((span, at) => span.classList.toggle("chosen", !isWhole() && row <= at && at <= last));
  $("#whole").disabled = isWhole();
  const passage = sample.views.find((view) => view.kind === "passage");
  $("#strongest").hidden = !passage || passage.sentences.length < 2;
  if (passage) {
    const heat = passageHeat(passage);
    const shares = passage.sentences.map(([text, first, end]) =>
      ({ text, first, share: total(heat.slice(first, end + 1)) })).filter(({ share }) => share > 0);
    const goTo = (first) => {
      choose({ depth: 0 });
      $(".passage").resume([0, (first + 0.5) / heat.length]);
      $(".passage").children[first].scrollIntoView({ block: "center" });
    };
    $("#sources").replaceChildren(...shares.sort((a, b) => b.share - a.share).slice(0, 3).map(({ text, first, share }) =>
      element("li", {}, element("button", { onclick: () => goTo(first) }, element("b", {}, `${Math.round(100 * share)}%`), " ", text))));
  }
  const words = sample.classes.slice(row, last + 1).map(({ name }) => name).join("").trim();
  return isWhole() ? "The whole answer" : `“${words.length > 60 ? `${words.slice(0, 59)}…` : words}”`;
}
