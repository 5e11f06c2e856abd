// The form that tries a prompt. A video is a job, which has progress; all else streams from /generate.

const JOB_POLL_MS = 400;
const JOB_SILENCE_MS = 60_000;
const UPLOAD_WITHIN_MS = 120_000;
let running = null;  // the AbortController of the request under way

const fieldsShown = () => [...$("try").querySelectorAll("label:not([hidden]) [name]")];
const pause = milliseconds => new Promise(resolve => setTimeout(resolve, milliseconds));

function showModalities(modalities) {
  const select = $("modality"), usual = ["text", "image", "video"];
  const names = [...new Set([...usual.filter(name => modalities.includes(name)), ...modalities])];
  if (names.join() === [...select.options].map(option => option.value).join()) return;
  select.replaceChildren(...names.map(name => new Option(name)));
  showFields();
}

function showFields() {
  const modality = $("modality").value;
  for (const label of $("try").querySelectorAll("[data-for]")) label.hidden = !label.dataset.for.includes(modality);
  $("prompt").placeholder = modality === "text" ? "What is the capital of France?" : "a red fox in the snow";
}

/** An empty field is left to the server's default. */
function readFields() {
  const given = fieldsShown().filter(input => input.value.trim());
  const valueOf = input => input.type === "number" ? input.valueAsNumber : input.value.trim();
  return { ...Object.fromEntries(given.map(input => [input.name, valueOf(input)])), ...readExtraFields() };
}

function readExtraFields() {
  try {
    const extra = parseJson($("extra").value.trim() || "{}");
    if (extra?.constructor === Object) return extra;
  } catch {}
  throw new ApiError({ message: 'Other fields must be a JSON object, such as {"fps": 12}.', param: "extra" });
}

function formOf(fields) {
  const form = new FormData();
  for (const [name, value] of Object.entries(fields)) {
    if (value !== undefined) form.append(name, typeof value === "string" || value instanceof File ? value : toJson(value));
  }
  return form;
}

async function* linesOf(reply) {
  let begun = "";
  for await (const piece of piecesOf(reply)) {
    const lines = piece.split("\n");
    lines[0] = begun + lines[0];
    begun = lines.pop();
    yield* lines;
  }
}

async function stream({ modality, prompt, fields, file, signal, report }) {
  // As JSON where it can be, since a form turns each newline into CRLF.
  const given = { text: prompt, output_modalities: modality, model_kwargs: fields };
  const reply = await call("generate", { method: "POST", body: file ? formOf({ ...given, files: file }) : toJson(given), signal });
  const decoder = new TextDecoder();
  let text = null;
  for await (const line of linesOf(reply)) {
    const { modality, data, metadata } = parseJson(line);
    const bytes = Uint8Array.from(atob(data), letter => letter.charCodeAt(0));
    if (modality === "error") throw new ApiError({ ...metadata, message: new TextDecoder().decode(bytes) }, reply);
    if (modality === "text") {
      text ??= $("answer").appendChild(el("pre.text", { tabindex: 0 }));
      const isFollowing = text.scrollHeight - text.scrollTop - text.clientHeight < 8;
      text.append(decoder.decode(bytes, { stream: true }));
      if (isFollowing) text.scrollTop = text.scrollHeight;
      report(dotted(metadata.completion_tokens && counted(metadata.completion_tokens, "token"), `seed ${metadata.seed}`,
        metadata.finish_reason === "length" && "cut at the token limit"));
    } else {
      $("answer").append(outputView(modality, bytes, metadata));
      const done = $("answer").childElementCount;
      if (fields.n > 1) report(`${done} of ${fields.n}`, done / fields.n);
    }
  }
}

/** A job makes one video, so `n` of them run in turn, with the seeds that one request would use. */
async function runJobs({ prompt, fields: { n = 1, ...fields }, file, signal, report }) {
  for (let done = 0; done < n; done++) {
    const body = file ? formOf({ prompt, ...fields, input_reference: file }) : toJson({ prompt, ...fields });
    // Stop does not cut this short: the job could be made all the same, and only its id can cancel it.
    const made = await callJson("v1/videos", { method: "POST", body, signal: AbortSignal.timeout(UPLOAD_WITHIN_MS) });
    const job = await followJob(made, signal, (state, percent) =>
      report(dotted(n > 1 && `video ${done + 1} of ${n}`, state), (done + percent / 100) / n));
    $("answer").append(await videoOf(job, signal));
    fields.seed = `${BigInt(job.seed) + 1n}`;
  }
  report("");
}

async function followJob(job, signal, report) {
  for (let heardAt = Date.now(); job.status !== "completed";) {
    if (job.status === "failed") throw new ApiError({ ...job.error, message: `${job.id} failed: ${job.error.message}` });
    report(dotted(job.status === "queued" ? "queued" : `${job.progress}%`,
      job.restarts && `resumed ${counted(job.restarts, "time")}`), job.progress);
    await pause(JOB_POLL_MS);
    if (signal.aborted) {
      await callJson(jobPath(job), { method: "DELETE" }).catch(error => {
        if (error.status !== 404) throw new ApiError({ message: `${job.id} may still be running: ${error.message}` });
      });
      throw signal.reason;
    }
    try {
      job = await callJson(jobPath(job));
      heardAt = Date.now();
    } catch (error) {
      if (error.status < 429) throw error;  // after any other the job may well go on, even on a restarted server
      if (Date.now() - heardAt > JOB_SILENCE_MS) {
        throw new ApiError({ message: `There has been no news of ${job.id} for ${JOB_SILENCE_MS / 1000} s.` });
      }
    }
  }
  return job;
}

async function generate(signal, report) {
  const modality = $("modality").value, file = $("file").closest("[hidden]") ? undefined : $("file").files[0];
  const request = { modality, prompt: $("prompt").value, fields: readFields(), file, signal, report };
  try {
    await (modality === "video" ? runJobs : stream)(request);
  } catch (error) {
    // A user's own model need not know a field that this page filled in by itself.
    const input = fieldsShown().find(each => each.name === error.param);
    if (error.status !== 400 || !input?.value || input.value !== input.defaultValue) throw error;
    input.value = "";
    await generate(signal, report);
  }
}

function showFailure(error) {
  const known = error instanceof ApiError ? error : { message: `The answer did not come in full: ${error.message}` };
  update($("try-error"), errorBox(known));
  const input = error.param && $("try").elements[error.param];
  if (input instanceof Element) {
    input.ariaInvalid = "true";
    input.closest("details")?.setAttribute("open", "");
  }
}

function forgetAnswer() {
  clearOutputs($("answer"));
  update($("try-error"));
  update($("progress-text"));
  for (const input of $("try").elements) input.ariaInvalid = null;
}

function showRunning(isRunning) {
  const hadFocus = document.activeElement === $("stop");
  $("progress").hidden = $("stop").hidden = !isRunning;
  $("go").ariaDisabled = `${isRunning}`;  // `disabled` would drop the focus
  if (hadFocus && !isRunning) $("go").focus();
}

$("try").onsubmit = async event => {
  event.preventDefault();
  if (running) return;
  forgetAnswer();
  running = new AbortController();
  const { signal } = running, startedAt = performance.now();
  let outcome = "Generating", detail = "";
  const tell = () =>
    update($("progress-text"), dotted(outcome, detail, `${((performance.now() - startedAt) / 1000).toFixed(1)} s`));
  const ticking = setInterval(tell, 100);
  $("progress").removeAttribute("value");
  showRunning(true);
  try {
    await generate(signal, (text, share) => {
      detail = text;
      if (share) $("progress").value = share;
    });
    outcome = "Done";
  } catch (error) {
    outcome = signal.aborted && !(error instanceof ApiError) ? "Stopped" : "Failed";
    if (outcome === "Failed") showFailure(error);
  }
  clearInterval(ticking);
  tell();
  running = null;
  showRunning(false);
};

$("stop").onclick = () => running?.abort();
$("modality").onchange = showFields;
$("prompt").onkeydown = event => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  $("try").requestSubmit();
};
