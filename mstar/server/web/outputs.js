// What a model gave, as something to see, hear or save.

const MEDIA_TYPES = { png: "image/png", jpeg: "image/jpeg", webp: "image/webp", mp4: "video/mp4", wav: "audio/wav" };
const USUAL_FORMATS = { image: "png", video: "mp4", audio: "wav" };
const PLAYERS = {
  image: src => el("img", { src, alt: "The generated image" }),
  // A browser starts only a muted video by itself, so one with sound waits for its user.
  video: (src, hasSound) => Object.assign(el("video", { src }),
    { controls: true, autoplay: !hasSound, loop: !hasSound, muted: !hasSound, playsInline: true }),
  audio: src => el("audio", { src, controls: "" }),
};

function clearOutputs(parent) {
  for (const link of parent.querySelectorAll("a[download]")) URL.revokeObjectURL(link.href);
  parent.replaceChildren();
}

/** The 44 bytes that make 16-bit PCM a WAV file. */
function wavHeader(bytes, { sample_rate: rate, num_channels: channels }) {
  const words = (...values) => new Uint32Array(values), halves = (...values) => new Uint16Array(values);
  return new Blob(["RIFF", words(36 + bytes), "WAVEfmt ", words(16), halves(1, channels),
                   words(rate, 2 * rate * channels), halves(2 * channels, 16), "data", words(bytes)]);
}

function actionTable(bytes, { shape: [, width], raw_action_dim: used = width }) {
  const rows = chunks([...new Float32Array(bytes.buffer)], width);
  const line = row => row.slice(0, used).map(value => value.toFixed(3).padStart(7)).join(" ");
  return el("pre.code.table", { tabindex: 0 }, rows.map(line).join("\n"));
}

function settingsView(modality, { settings, checkpoint }) {
  const again = Object.assign(el("button", { type: "button" }, "Use these settings"), { onclick: () => useSettings(modality, settings) });
  const { prompt, ...rest } = settings, shown = Object.entries(rest).map(([name, value]) => [spaced(name), asText(value)]);
  return el("details.settings", el("summary", "Settings"), el("p.whole", prompt),
    facts({ ...Object.fromEntries(shown), checkpoint: checkpoint && dotted(checkpoint.name, checkpoint.digest) }), again);
}

/** `data` is bytes or a blob. */
function outputView(modality, data, metadata) {
  const isPcm = modality === "audio" && metadata.sample_rate;
  const format = isPcm ? "wav" : metadata.output_format ?? USUAL_FORMATS[modality] ?? "bin";
  // Only known types, since a blob has this page's origin.
  const type = MEDIA_TYPES[format] ?? "application/octet-stream";
  const href = URL.createObjectURL(new Blob(isPcm ? [wavHeader(data.length, metadata), data] : [data], { type }));
  const hasSound = format === "mp4" && metadata.settings?.generate_sound;
  return el("figure",
    modality === "action" && metadata.shape ? actionTable(data, metadata) : PLAYERS[type.split("/")[0]]?.(href, hasSound),
    el("figcaption", el("small", dotted(`seed ${metadata.seed}`, metadata.size, hasSound && "with sound"), " · ",
      el("a", { href, download: `${modality}-${metadata.seed}.${format}` }, `save ${format}`))),
    metadata.settings && settingsView(modality, metadata),
    metadata.notice && el("div.notice.warn", metadata.notice));
}
