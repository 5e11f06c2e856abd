// Making and updating elements. Whatever the server says goes in as text nodes, never as markup.

const $ = id => document.getElementById(id);
const isShown = child => Boolean(child) || child === 0;

/** `el("p.dim", {title: "…"}, "text", child)`. Children that are false, null or empty are left out. */
function el(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const made = document.createElement(tag);
  if (classes.length) made.className = classes.join(" ");
  if (children[0]?.constructor === Object) {
    for (const [name, value] of Object.entries(children.shift())) setAttribute(made, name, value);
  }
  made.append(...children.flat().filter(isShown));
  return made;
}

function setAttribute(element, name, value) {
  if (name === "style") element.style.cssText = value;  // the policy forbids the attribute
  else element.setAttribute(name, value);
}

/**
 * Makes `parent` hold `children`, and keeps the nodes that it has, so that a poll takes away no focus, selection
 * or open `<details>`. Siblings that come and go are told apart by `data-key`.
 */
function update(parent, ...children) {
  const kindOf = node => `${node.nodeName} ${node.dataset?.key}`;
  const spare = [...parent.childNodes];
  const pairs = children.flat().filter(isShown).map(child => {
    const wanted = child instanceof Node ? child : new Text(child);
    const at = spare.findIndex(node => kindOf(node) === kindOf(wanted));
    return [at < 0 ? wanted : spare.splice(at, 1)[0], wanted];
  });
  for (const node of spare) node.remove();
  pairs.forEach(([node, wanted], at) => {
    if (parent.childNodes[at] !== node) parent.insertBefore(node, parent.childNodes[at] ?? null);
    if (node.isEqualNode(wanted)) return;
    if (node instanceof Text) return void (node.data = wanted.data);
    for (const name of node.getAttributeNames()) {
      if (name !== "open" && !wanted.hasAttribute(name)) node.removeAttribute(name);
    }
    for (const { name, value } of wanted.attributes) setAttribute(node, name, value);
    update(node, [...wanted.childNodes]);
  });
}

const dotted = (...parts) => parts.filter(Boolean).join(" · ");
const counted = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;
const spaced = name => name.replaceAll("_", " ");

function clock(unixSeconds) {
  const date = new Date(1000 * unixSeconds);
  return date.toDateString() === new Date().toDateString() ? date.toLocaleTimeString() : date.toLocaleString();
}

function facts(pairs) {
  const known = Object.entries(pairs).filter(([, value]) => isShown(value));
  return el("dl.facts", known.map(([name, value]) => el("div", el("dt", name), el("dd", value))));
}

function errorBox(error) {
  const about = dotted(error.status && `HTTP ${error.status}`, error.code, error.requestId && `request ${error.requestId}`);
  return el("div.notice.bad", { role: "alert" }, el("p", error.message), about && el("small", about));
}
