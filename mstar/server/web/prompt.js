// Running what the form asks for. A picture or a video is a job, which has progress; all else streams from /generate.

const JOB_POLL_MS = 400;
const JOB_SILENCE_MS = 60_000;
const UPLOAD_WITHIN_MS = 120_000;
const MOST_AT_ONCE = 100;
const IMAGE_PRIORITY = -1;  // so that it waits for a step of a video, as a direct request would, and not for its end
let running = null;  // the AbortController of the request under way
let hasJobs = false;
let ownJobs = [];  // of the request under way, those that are still to be shown

const pause = milliseconds => new Promise(resolve => setTimeout(resolve, milliseconds));

/** The tab's storage has them too, so that a reload goes on with them. */
function keepJobs(jobs) {
  ownJobs = jobs;
  remember("jobs", jobs.length ? toJson(jobs) : null);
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

async function stream({ modality, prompt, fields, files, signal, report }) {
  const file = files.image ?? files.video;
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

/** A job makes one output, so `n` of them are made at once, with the seeds that one request would use. */
async function makeJobs({ prompt, fields: { n = 1, ...fields }, files, signal }) {
  if (!(Number.isInteger(n) && n >= 1 && n <= MOST_AT_ONCE)) {
    throw new ApiError({ message: `Count must be a whole number from 1 to ${MOST_AT_ONCE}.`, param: "n" });
  }
  while (ownJobs.length < n && !signal.aborted) {
    const body = Object.keys(files).length ? formOf({ prompt, ...fields, ...files }) : toJson({ prompt, ...fields });
    // Stop does not cut this short: the job could be made all the same, and only its id can cancel it.
    const job = await callJson("v1/videos", { method: "POST", body, signal: AbortSignal.timeout(UPLOAD_WITHIN_MS) });
    keepJobs([...ownJobs, job]);
    fields.seed = `${BigInt(job.seed) + 1n}`;
  }
}

async function followJobs(signal, report) {
  const count = ownJobs.length;
  try {
    for (let done = 0; done < count; done++) {
      const job = await followFirstJob(signal, (state, percent) =>
        report(dotted(count > 1 && `${done + 1} of ${count}`, state), (done + percent / 100) / count));
      $("answer").append(await resultOf(job, signal));
      keepJobs(ownJobs.slice(1));
    }
    report("");
  } catch (error) {
    for (const { id } of signal.aborted ? ownJobs.toReversed() : []) {
      await callJson(jobPath(id), { method: "DELETE" }).catch(failure => {
        if (failure.status !== 404) throw new ApiError({ message: `${id} may still be running: ${failure.message}` });
      });
    }
    throw error;
  }
}

async function followFirstJob(signal, report) {
  let [job] = ownJobs;
  for (let heardAt = Date.now(); job.status !== "completed";) {
    if (job.status === "failed") throw new ApiError({ ...job.error, message: `${job.id} failed: ${job.error.message}` });
    report(dotted(job.status === "queued" ? "queued" : `${job.progress}%`,
      job.restarts && `resumed ${counted(job.restarts, "time")}`), job.progress);
    await pause(JOB_POLL_MS);
    signal.throwIfAborted();
    try {
      job = ownJobs[0] = await callJson(jobPath(job.id));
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
  const modality = $("modality").value, files = Object.fromEntries(uploads().map(input => [input.name, input.files[0]]));
  const request = { modality, prompt: $("prompt").value, fields: readFields(), files, signal, report };
  const { output_format } = schema[modality].defaults, isImageJob = modality === "image" && output_format;
  if (!hasJobs || !(modality === "video" || isImageJob)) return stream(request);
  const asImage = isImageJob && { output_format, priority: IMAGE_PRIORITY };
  let refusal = null;
  await makeJobs({ ...request, fields: { ...asImage, ...request.fields } }).catch(error => refusal = error);
  if (isImageJob && refusal?.code === "queue_full" && !ownJobs.length) return stream(request);
  await followJobs(signal, report);
  if (refusal) throw refusal;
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

async function run(work) {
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
    await work(signal, (text, share) => {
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
  keepJobs([]);
  showRunning(false);
}

function goOnAfterReload() {
  ownJobs = parseJson(recall("jobs") ?? "[]");
  if (ownJobs.length) run(followJobs);
}

$("try").onsubmit = event => {
  event.preventDefault();
  run(generate);
};

$("stop").onclick = () => running?.abort();
$("prompt").onkeydown = event => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  $("try").requestSubmit();
};
