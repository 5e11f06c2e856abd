// The form's fields, which come from the served model's schema. An empty one shows its default, and gets it.

const FIRST_FIELDS = ["size", "num_frames", "num_inference_steps", "guidance_scale", "n", "temperature", "top_p", "max_tokens"];
const LABELS = { num_frames: "Frames", num_inference_steps: "Steps", guidance_scale: "Guidance", n: "Count" };
const SEED = { type: "string", description: "The same seed and settings give the same result." };
// At the API's temperature of 1, small chat models often talk nonsense.
const PAGE_VALUES = { temperature: "0.2", top_p: "0.9" };
let schema = {};  // by modality: its `fields` and their `defaults`

const inputs = () => [...$("try").querySelectorAll("[name]")];
const uploads = () => inputs().filter(input => input.files?.length);
const asText = value => typeof value === "string" ? value : toJson(value);
const labelOf = name => LABELS[name] ?? spaced(name).replace(/^./, letter => letter.toUpperCase());

function showSchema(served) {
  if (toJson(served) === toJson(schema)) return;
  schema = served;
  const chosen = $("modality").value, names = [...new Set(["text", "video", "image", ...Object.keys(schema)])];
  $("modality").replaceChildren(...names.filter(name => name in schema).map(name => new Option(name, name, false, name === chosen)));
  showFields();
}

function inputFor(name, field, usual) {
  const kind = field.anyOf?.[0] ?? field, choices = kind.enum ?? (kind.type === "boolean" && [true, false]);
  if (field.format === "data-url") {
    return el("input", { name, type: "file", accept: name.includes("image") ? "image/*,.heic,.heif" : "video/*" });
  }
  const hint = name === "seed" ? "random" : usual === undefined || usual === "" ? "none" : asText(usual);
  if (choices) return el("select", { name }, new Option(`default: ${hint}`, ""), choices.map(each => new Option(each)));
  const asNumber = ["integer", "number"].includes(kind.type) && { type: "number", step: "any" };
  return el("input", { name, placeholder: hint, ...asNumber, ...(kind.type === "array" && { "data-json": "" }) });
}

/** What has been typed or chosen stays, where the new modality has that field too. */
function showFields() {
  const { fields, defaults } = schema[$("modality").value], before = new Map(inputs().map(input => [input.name, input]));
  const view = name => {
    const field = fields[name] ?? SEED, old = before.get(name), fresh = inputFor(name, field, defaults[name]);
    const input = old?.files ? old : fresh;
    if (!input.files && name !== "output_format") input.value = old?.value ?? PAGE_VALUES[name] ?? "";
    const isWide = input.files || name.includes("prompt") && input.type === "text";
    return el(isWide ? "label.wide" : "label", { title: field.description }, labelOf(name), input);
  };
  const named = Object.keys(fields).filter(name => fields[name].description);
  const first = [...FIRST_FIELDS, ...($("modality").value === "action" ? ["domain_name"] : [])].filter(name => named.includes(name));
  $("first-fields").replaceChildren(...[...first, "seed"].map(view));
  $("more-fields").replaceChildren(...named.filter(name => !first.includes(name)).map(view));
  showUploads();
}

function showUploads() {
  update($("uploads"), uploads().map(({ name, files: [file] }) =>
    el("li.row", { "data-key": name }, el("span", `${labelOf(name)}: ${file.name}`), el("button", { type: "button" }, "Remove"))));
}

function readFields() {
  const valueOf = input => {
    const text = input.value.trim();
    if (input.type === "number") return input.valueAsNumber;
    if (input.type === "select-one" && ["true", "false"].includes(text)) return text === "true";
    return "json" in input.dataset ? readJson(text.startsWith("[") ? text : `[${text}]`, Array, input.name) : text;
  };
  const given = inputs().filter(input => !input.files && input.value.trim());
  const extra = readJson($("extra").value.trim() || "{}", Object, "extra");
  return { ...Object.fromEntries(given.map(input => [input.name, valueOf(input)])), ...extra };
}

function readJson(text, kind, param) {
  try {
    const value = parseJson(text);
    if (value?.constructor === kind) return value;
  } catch {}
  const wanted = kind === Array ? "a JSON list, such as [0, 1]" : 'a JSON object, such as {"fps": 12}';
  throw new ApiError({ message: `${param === "extra" ? "Other fields" : labelOf(param)} must be ${wanted}.`, param });
}

/** Fills the form so that it makes a result again. Any uploads are the user's to choose once more. */
function useSettings(modality, { prompt, ...settings }) {
  if (modality in schema) $("modality").value = modality;
  showFields();
  $("prompt").value = prompt;
  for (const input of inputs().filter(each => !each.files)) {
    input.value = input.name in settings ? asText(settings[input.name]) : "";
    // An empty field would get the default, so an empty value that differs from it goes with the others.
    if (input.value || !schema[$("modality").value].defaults[input.name]) delete settings[input.name];
  }
  $("extra").value = Object.keys(settings).length ? toJson(settings) : "";
  $("prompt").focus();
}

$("modality").onchange = showFields;
$("more-fields").onchange = showUploads;
$("uploads").onclick = ({ target }) => {
  if (!target.matches("button")) return;
  $("try").elements[target.closest("li").dataset.key].value = "";
  showUploads();
};
$("clear").onclick = () => {
  for (const input of [...inputs(), $("extra")]) input.value = PAGE_VALUES[input.name] ?? "";
  showUploads();
};
