// What the scripts of all pages share. Users' text is only ever set as text.

const $ = (selector) => document.querySelector(selector);
const settings = JSON.parse($("#settings").textContent);
const clamp = (value, low, high) => Math.max(low, Math.min(high, value));

function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  for (const child of children) made.append(child);
  return made;
}

function shape(tag, attributes, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

function number(value) {
  const size = Math.abs(value);
  const text = size >= 0.1 || size === 0 ? size.toFixed(2) : size.toPrecision(2);
  return (value < 0 ? "−" : "") + text;
}

const signed = (value) => (value > 0 ? "+" : "") + number(value);

function colour(value, limit) {
  const middle = (settings.ramp.length - 1) / 2;
  return settings.ramp[Math.round(middle + middle * clamp(value / limit, -1, 1))];
}
