// Sends a route's example, and shows the reply as it comes.

const MOST_REPLY_CHARS = 20_000;

function requestOf(form) {
  const query = new URLSearchParams(), fields = new FormData();
  let path = form.dataset.path.slice(1);
  for (const { name, value, dataset } of form.querySelectorAll("input")) {
    if (dataset.in === "path") path = path.replace(`{${name}}`, encodeURIComponent(value));
    else if (value) (dataset.in === "query" ? query : fields).append(name, value);
  }
  const body = form.elements.json?.value ?? (form.dataset.method === "POST" ? fields : undefined);
  return [query.size ? `${path}?${query}` : path, { method: form.dataset.method, body }];
}

async function showReply(reply, place) {
  const type = reply.headers.get("Content-Type") ?? "", id = reply.headers.get("X-Request-Id");
  place.replaceChildren(
    el("p.row", el(`span.tag.${reply.ok ? "good" : "bad"}`, reply.status), el("small", dotted(type, id && `request ${id}`))));
  if (!/json|^text/.test(type)) {
    const href = URL.createObjectURL(await reply.blob());
    return place.append(el("a", { href, download: type === "video/mp4" ? "video.mp4" : "reply" }, "Save the file"));
  }
  const shown = place.appendChild(el("pre.code", { tabindex: 0 }));
  let text = "";
  for await (const piece of piecesOf(reply)) {
    if (text.length > MOST_REPLY_CHARS) continue;
    text = (text + piece).replace(/([A-Za-z0-9+/]{40})[A-Za-z0-9+/=]{200,}(?=")/g, "$1…");  // base64
    shown.textContent = text.length > MOST_REPLY_CHARS ? `${text.slice(0, MOST_REPLY_CHARS)}…` : text;
  }
  if (type === "application/json" && text.length <= MOST_REPLY_CHARS) shown.textContent = toJson(parseJson(text), 2);
}

document.onsubmit = async event => {
  event.preventDefault();
  const form = event.target, stop = form.elements.stop, place = form.querySelector(".reply");
  if (!stop.hidden) return;
  const [path, options] = requestOf(form), controller = new AbortController();
  apiKey = $("key").value.trim();
  URL.revokeObjectURL(place.querySelector("a")?.href ?? "");
  place.replaceChildren();
  Object.assign(stop, { hidden: false, onclick: () => controller.abort() });
  try {
    await showReply(await send(path, { ...options, signal: controller.signal }), place);
  } catch (error) {
    place.append(controller.signal.aborted ? el("small", "Stopped.") : errorBox({ message: `No whole reply came: ${error.message}` }));
  }
  stop.hidden = true;
};
