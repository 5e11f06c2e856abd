// What a model gave, as something to see, hear or save.

const MEDIA_TYPES = { png: "image/png", jpeg: "image/jpeg", webp: "image/webp", mp4: "video/mp4", wav: "audio/wav" };
const USUAL_FORMATS = { image: "png", video: "mp4", audio: "wav" };
const PLAYERS = {
  image: src => el("img", { src, alt: "The generated image" }),
  video: src => Object.assign(el("video", { src }), { controls: true, autoplay: true, loop: true, muted: true, playsInline: true }),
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

/** `data` is bytes or a blob. */
function outputView(modality, data, metadata) {
  const isPcm = modality === "audio" && metadata.sample_rate;
  const format = isPcm ? "wav" : metadata.output_format ?? USUAL_FORMATS[modality] ?? "bin";
  // Only known types, since a blob has this page's origin.
  const type = MEDIA_TYPES[format] ?? "application/octet-stream";
  const href = URL.createObjectURL(new Blob(isPcm ? [wavHeader(data.length, metadata), data] : [data], { type }));
  return el("figure",
    modality === "action" && metadata.shape ? actionTable(data, metadata) : PLAYERS[type.split("/")[0]]?.(href),
    el("figcaption", el("small", dotted(`seed ${metadata.seed}`, metadata.size), " · ",
      el("a", { href, download: `${modality}-${metadata.seed}.${format}` }, `save ${format}`))),
    metadata.notice && el("div.notice.warn", metadata.notice));
}
