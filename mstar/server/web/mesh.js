// The failure domains with their meshes, the start-up timeline and the faults.

const START_PHASES =
  ["launching", "rendezvous", "cpu_groups", "device_groups", "verifying", "downloading", "loading", "warming"];
const DOMAIN_TONES = { serving: "good", paused: "bad", diagnosing: "bad", stopping: "bad", spent: "bad" };
const SLOWDOWN_WORTH_SHOWING = 1.5;
let chosenCell = null;  // the key of the one whose rank's details are open

const nameRanks = ranks => `${ranks.length === 1 ? "rank" : "ranks"} ${ranks.join(", ")}`;
const inSeconds = seconds => `${seconds.toFixed(seconds < 100 ? 2 : 0)} s`;
const inBytes = bytes => bytes < 1e9 ? `${(bytes / 1e6).toFixed(0)} MB` : `${(bytes / 1e9).toFixed(1)} GB`;
const chunks = (items, size) =>
  Array.from({ length: items.length / size }, (_, at) => items.slice(at * size, (at + 1) * size));

function stateOf(rank) {
  if (rank.at_fault) return ["at fault", "fault"];
  if (rank.stopped) return ["stopped", "fault"];
  if (rank.phase === "downloading" && rank.download?.total_bytes) {
    return [`downloading ${Math.floor(100 * rank.download.bytes / rank.download.total_bytes)}%`, rank.phase];
  }
  return [spaced(rank.phase), rank.phase];
}

function rankDetails(rank) {
  return el("div.rank-details", facts({
    rank: rank.rank,
    state: stateOf(rank)[0],
    host: dotted(`${rank.node_rank}`, rank.host),
    device: rank.device,
    pid: rank.pid,
    "peak memory": rank.peak_memory_bytes ? inBytes(rank.peak_memory_bytes) : null,
    collectives: rank.collectives,
    nodes: rank.nodes.join(", "),
  }));
}

function grid(ranks, columns, place) {
  return el("div.mesh", { style: `--columns: ${columns}` }, ranks.map(rank => {
    const [state, kind] = stateOf(rank), key = `${place}:${rank.rank}`;
    const attributes = { "data-key": key, "aria-expanded": key === chosenCell, "aria-label": `rank ${rank.rank}, ${state}` };
    return el(`button.rank.${kind}`, attributes, el("b", el("span", "rank "), rank.rank), el("small", state));
  }));
}

function instanceView(instance, status) {
  const { tp_size: tp, sp_size: sp, cfg_size: cfg, left_out: leftOut, slowdown } = instance;
  const name = instance.nodes.join(", ");
  const peers = status.instances.filter(each => each.nodes.join(", ") === name);
  const halves = chunks(instance.ranks.map(rank => status.ranks[rank]), tp * sp);
  const shape = [`TP ${tp}`, `SP ${sp}`, cfg > 1 && `CFG ${cfg}`].filter(Boolean).join(" × ");
  const half = (ranks, at) => el("div", cfg > 1 && el("small.half", `CFG half ${at}`), grid(ranks, tp, name));
  return el("div.instance", { "data-key": `${name} ${instance.ranks}` },
    el("h4", name, peers.length > 1 && el("span.dim", ` replica ${peers.indexOf(instance)}`)),
    el("p.shape", el("small", shape),
      leftOut?.length > 0 && el("span.tag.warn", `shrunk from SP ${sp + leftOut.length / tp / cfg}, without ${nameRanks(leftOut)}`),
      slowdown >= SLOWDOWN_WORTH_SHOWING && el("span.tag.warn", `${slowdown.toFixed(1)}× slower than its fastest peer`)),
    el("div.halves", halves.map(half)));
}

const looseRanks = ranks => grid(ranks, Math.min(ranks.length, 4), "");

/** The meshes, and below them the details of the chosen rank if it is one of theirs. */
function withDetails(meshes, status) {
  const body = el("div.instances", meshes);
  const hasChosen = body.querySelector('[aria-expanded="true"]');
  return [body, hasChosen && rankDetails(status.ranks[chosenCell.split(":").pop()])];
}

function domainView(domain, status) {
  const instances = status.instances.filter(each => each.domain === domain.domain);
  const tone = DOMAIN_TONES[domain.state] ?? "warn";
  const meshes = instances.length ? instances.map(each => instanceView(each, status))
                                  : looseRanks(domain.ranks.map(rank => status.ranks[rank]));
  return el(`div.domain.${tone}`, { "data-key": domain.domain },
    el("div.row", el("h3", `Domain ${domain.domain}`), el(`span.tag.${tone}`, spaced(domain.state))),
    withDetails(meshes, status),
    domain.reason && el("p.why", domain.reason),
    el("footer", el("small", dotted(!instances.length && "outside the mesh", `generation ${domain.generation}`,
      domain.faults_charged && `${counted(domain.faults_charged, "fault")} charged`))));
}

function showDomains(status) {
  const domains = [...status.domains].sort((one, other) => one.domain - other.domain);
  const outside = status.ranks.filter(rank => rank.domain === null);
  update($("domains"), domains.map(domain => domainView(domain, status)),
    outside.length > 0 && el("div.domain.outside", el("h3", "Outside the mesh"), withDetails(looseRanks(outside), status)));
}

function showTimeline({ ranks }) {
  const endOf = rank => Math.max(0, ...rank.timeline.map(span => span.start_s + span.seconds));
  const longest = Math.max(0.001, ...ranks.map(endOf));
  const bar = span => el(`i.${span.phase}`,
    { style: `left: ${100 * span.start_s / longest}%; width: ${100 * span.seconds / longest}%` });
  update($("timeline"), ranks.filter(rank => rank.timeline.length).map(rank => el("details", { "data-key": rank.rank },
    el("summary", el("span", `rank ${rank.rank}`), el("span.track", rank.timeline.map(bar)), el("small", inSeconds(endOf(rank)))),
    facts(Object.fromEntries(rank.timeline.map(span => [spaced(span.phase), inSeconds(span.seconds)]))))));
  const passed = new Set(ranks.flatMap(rank => rank.timeline.map(span => span.phase)));
  update($("legend"), START_PHASES.filter(phase => passed.has(phase)).map(phase => el(`small.${phase}`, spaced(phase))));
}

function showFaults(status) {
  const faults = status.recent_faults ?? [status.last_fault].filter(Boolean);
  update($("faults"), faults.length ? faults.map(fault => el("li", { "data-key": fault.time },
    el("p.cause", [fault.reason, fault.error].filter(Boolean).join(": ")),
    el("small", dotted(clock(fault.time), `generation ${fault.generation}`, fault.exit_code > 0 && `exit code ${fault.exit_code}`)),
    fault.stack && el("details", el("summary", "Stack"), el("pre.code", { tabindex: 0 }, fault.stack)),
  )) : el("li.none", "None since the server started."));
}
