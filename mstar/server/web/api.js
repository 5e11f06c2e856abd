// Calls to the server. Paths are relative, so that they keep a gateway's prefix.

const ANSWER_WITHIN_MS = 5000;

// What a reload keeps, and closing the tab forgets. Servers behind one gateway differ in their paths.
const storageKey = name => `mstar ${location.pathname} ${name}`;
const recall = name => sessionStorage.getItem(storageKey(name));
const remember = (name, text) => text ? sessionStorage.setItem(storageKey(name), text) : sessionStorage.removeItem(storageKey(name));

let apiKey = recall("key") ?? "";

class ApiError extends Error {
  constructor({ message, code, param, status }, reply) {
    super(message);
    Object.assign(this, { code, param, status, requestId: reply?.headers.get("X-Request-Id") });
  }
}

function send(path, { headers = {}, ...options } = {}) {
  // A header holds bytes, and the server reads the key as UTF-8.
  if (apiKey) headers.Authorization = `Bearer ${String.fromCharCode(...new TextEncoder().encode(apiKey))}`;
  return fetch(path, { cache: "no-store", headers, ...options });
}

/** The reply if it is a success. Otherwise throws an `ApiError`. */
async function call(path, options) {
  const reply = await send(path, options);
  if (reply.ok) return reply;
  const body = await reply.json().catch(() => null);  // a gateway's errors have other shapes
  const error = body?.error?.message ? body.error : { message: reply.statusText || "The request failed." };
  throw new ApiError({ ...error, status: reply.status }, reply);
}

async function callJson(path, options) {
  const reply = await call(path, { signal: AbortSignal.timeout(ANSWER_WITHIN_MS), ...options });
  return parseJson(await reply.text());
}

// A seed has 63 bits and a JavaScript number 53, so here a seed is a string of digits.
const parseJson = text => JSON.parse(text.replace(/"seed":\s*(\d+)(?=\s*[,}])/g, '"seed":"$1"'));
const toJson = value => JSON.stringify(value).replace(/("seed":)"0*(\d+)"/g, "$1$2");

/** A reply's text, piece by piece as it comes. */
async function* piecesOf(reply) {
  const reader = reply.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let next; !(next = await reader.read()).done;) yield next.value;
}
