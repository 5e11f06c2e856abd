// The newest video jobs, whoever started them.

const JOBS_SHOWN = 6;
const JOB_TONES = { completed: "good", failed: "bad", in_progress: "busy" };
let recentJobs = [];

const jobPath = job => `v1/videos/${job.id}`;

async function videoOf(job, signal) {
  return outputView("video", await (await call(`${jobPath(job)}/content`, { signal })).blob(), job);
}

function jobView(job) {
  const state = job.status === "in_progress" ? `${job.progress}%` : job.status;
  return el("li.job", { "data-key": job.id },
    el("div", el("p.prompt", job.prompt || "(no prompt)"),
      el("small", dotted(clock(job.created_at), job.size, `seed ${job.seed}`,
        job.restarts && `resumed ${counted(job.restarts, "time")}`)),
      job.error && el("p.why.bad", job.error.message),
      !job.completed_at && job.notice && el("p.why", job.notice)),
    el(`span.tag.${JOB_TONES[job.status] ?? "plain"}`, state),
    job.status === "completed" && el("button", { "aria-label": `Play ${job.id}` }, "Play"));
}

async function refreshJobs() {
  try {
    recentJobs = (await callJson(`v1/videos?limit=${JOBS_SHOWN}`)).data;
    update($("jobs"), recentJobs.length ? recentJobs.map(jobView) : el("li.none", "None yet."));
    update($("jobs-error"));
  } catch (error) {
    update($("jobs-error"), errorBox(error instanceof ApiError ? error : { message: "The list of jobs did not come." }));
  }
}

function forgetJobs() {
  recentJobs = [];
  update($("jobs"));
  update($("jobs-error"));
  clearOutputs($("played"));
}

$("jobs").onclick = async ({ target }) => {
  if (!target.matches("button")) return;
  const job = recentJobs.find(each => each.id === target.closest("li").dataset.key);
  const view = await videoOf(job).catch(errorBox);
  clearOutputs($("played"));
  $("played").append(view);
  view.scrollIntoView({ block: "nearest" });
};
