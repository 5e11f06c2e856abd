// Follows the server. What it last said stays on the page, marked with its time, until it says something else.

const POLL_MS = 500;
const JOBS_POLL_MS = 1500;
const STATE_TONES = { healthy: "good", starting: "busy", failed: "bad", unreachable: "bad" };
const STORE_TROUBLES = {
  database_away: "The job database is away.",
  folder_away: "The jobs' folder is away.",
  folder_full: "The jobs' disk is full.",
  store_full: "The job store is full of videos that nobody has fetched.",
};
let lastHealth = null, lastStatus = null;  // each with its `heardAt`
let lockedOut = null;  // the 401 that the present key got
let schemaOf = null;  // the state of the server in which its schema was read
let isFresh = false;  // whether the last poll brought `lastStatus`

const heardNow = body => ({ ...body, heardAt: Date.now() / 1000 });

function showState(state, reason) {
  $("state").className = STATE_TONES[state] ?? "warn";
  update($("state"), state);
  update($("reason"), reason);
  document.title = state === "healthy" ? "mstar" : `${state} · mstar`;
}

function showStatus(status) {
  if (status.started_at !== lastStatus?.started_at) forgetStatus();  // another run, perhaps of another model
  lastHealth = lastStatus = status;
  showState(status.status, status.reason);
  update($("model"), status.served_model_names?.join(", ") || status.model);
  update($("summary"), facts({
    "ranks ready": `${status.ranks_ready} of ${status.world_size}`,
    running: status.requests.running,
    queued: status.requests.queued,
    generation: status.generation,
  }));
  update($("notices"),
    status.job_store in STORE_TROUBLES && el("div.notice.bad", STORE_TROUBLES[status.job_store]),
    status.config?.state === "applying" && el("div.notice.warn", "An edit of the config is being applied."),
    status.config?.state === "rejected" && el("div.notice.warn", `An edit of the config was rejected: ${status.config.error}`));
  showDomains(status);
  showTimeline(status);
  showFaults(status);
  hasJobs = Boolean(status.job_modality);
  update($("introduction"), status.introduction && el("div.notice.busy", status.introduction));
  $("prompt").hidden = !status.takes_prompt;
  $("prompt").placeholder = status.example_prompt || (hasJobs ? "a red fox in the snow" : "What is the capital of France?");
  $("jobs-card").hidden = !status.job_modality;
  $("details").hidden = false;
  $("lock").hidden = true;
}

function forgetStatus() {
  forgetJobs();  // but results stay on screen, and a request under way is left to end by itself
  lastStatus = chosenCell = null;
  for (const id of ["model", "summary", "notices", "domains", "timeline", "faults", "introduction"]) update($(id));
  $("details").hidden = true;
}

function showLock(error) {
  forgetStatus();
  update($("key-error"), apiKey && errorBox({ ...error, message: "That key was refused." }));
  $("key").ariaInvalid = `${Boolean(apiKey)}`;
  if ($("lock").hidden) {
    $("lock").hidden = false;
    $("key").focus();
  }
}

/** The probes need no key, and answer when the server is too busy for anything else. */
async function readHealth() {
  try {
    const body = await (await fetch("health", { signal: AbortSignal.timeout(ANSWER_WITHIN_MS) })).json();
    return body.reason ? heardNow(body) : null;
  } catch {
    return null;
  }
}

async function showTrouble(error) {
  const health = error.name === "TimeoutError" ? null : await readHealth();
  if (error.status === 401) showLock(error);
  if (health) {
    lastHealth = health;
    showState(health.status, health.reason);
  } else {
    lockedOut = null;  // the next server may take it
    showState("unreachable", "The server does not answer.");
  }
  const lastWords = !health && lastHealth &&
    el("p", `At ${clock(lastHealth.heardAt)} its state was `, el("b", lastHealth.status), `: ${lastHealth.reason}`);
  const refusal = health && error.status !== 401 && el("p", `Its status did not come: ${error.message}`);
  const age = lastStatus && el("small", `The rest of this page is as of ${clock(lastStatus.heardAt)}.`);
  update($("stale"), (lastWords || refusal) && el("div.notice.bad", lastWords, refusal, age));
}

async function refresh() {
  const key = apiKey;
  // Asking again with a key that was refused would only fill the server's log.
  const answer = lockedOut ?? await callJson("status").catch(error => error);
  if (key !== apiKey) return;  // it answers for a key that has since been replaced
  lockedOut = answer.status === 401 ? answer : null;
  isFresh = !(answer instanceof Error);
  document.body.classList.toggle("stale", !isFresh);
  if (!isFresh) return showTrouble(answer);
  update($("stale"));
  // A model may learn its fields as it starts, and an edit of the config may change their defaults.
  if (schemaOf !== (schemaOf = toJson([answer.started_at, answer.status, answer.config]))) {
    await callJson("v1/schema").then(showSchema, () => schemaOf = null);
  }
  showStatus(heardNow(answer));
}

async function repeat(task, milliseconds) {
  try {
    await task();
  } finally {
    setTimeout(repeat, milliseconds, task, milliseconds);
  }
}

$("unlock").onsubmit = event => {
  event.preventDefault();
  apiKey = $("key").value.trim();
  remember("key", apiKey);
  lockedOut = null;
  update($("key-error"));
};

$("domains").onclick = ({ target }) => {
  const key = target.closest(".rank")?.dataset.key;
  if (!key) return;
  chosenCell = key === chosenCell ? null : key;
  showDomains(lastStatus);
};

await repeat(refresh, POLL_MS);
goOnAfterReload();
repeat(() => isFresh && !$("jobs-card").hidden && !document.hidden && refreshJobs(), JOBS_POLL_MS);
