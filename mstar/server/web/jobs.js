// The newest jobs, whoever started them, below this tab's own.

const JOBS_A_PAGE = 6, MOST_LISTED = 100;
const JOB_TONES = { completed: "good", failed: "bad", in_progress: "busy" };
let recentJobs = [], jobsWanted = JOBS_A_PAGE;

const jobPath = id => `v1/videos/${id}`;
const modalityOf = job => /png|jpeg|webp/.test(job.output_format) ? "image" : "video";

async function resultOf(job, signal) {
  return outputView(modalityOf(job), await (await call(`${jobPath(job.id)}/content`, { signal })).blob(), job);
}

function jobView(job) {
  const state = job.status === "in_progress" ? `${job.progress}%` : job.status, verb = modalityOf(job) === "image" ? "Show" : "Play";
  return el("li.job", { "data-key": job.id },
    el("div", el("details", el("summary.prompt", job.prompt || "(no prompt)"), el("p.whole", job.settings?.prompt ?? job.prompt)),
      el("small", dotted(clock(job.created_at), job.size, `seed ${job.seed}`,
        job.restarts && `resumed ${counted(job.restarts, "time")}`)),
      job.error && el("p.why.bad", job.error.message),
      !job.completed_at && job.notice && el("p.why", job.notice)),
    el(`span.tag.${JOB_TONES[job.status] ?? "plain"}`, state),
    job.status === "completed" && el("button", { "aria-label": `${verb} ${job.id}` }, verb));
}

async function refreshJobs() {
  try {
    let listed = [], page;
    do {
      const after = page ? `&after=${page.last_id}` : "";
      page = await callJson(`v1/videos?limit=${Math.min(MOST_LISTED, jobsWanted - listed.length)}${after}`);
      listed.push(...page.data);
    } while (page.has_more && listed.length < jobsWanted);
    recentJobs = [...ownJobs.filter(job => !listed.some(each => each.id === job.id)), ...listed];
    update($("jobs"), recentJobs.length ? recentJobs.map(jobView) : el("li.none", "None yet."));
    $("older").hidden = !page.has_more;
    update($("jobs-error"));
  } catch (error) {
    update($("jobs-error"), errorBox(error instanceof ApiError ? error : { message: "The list of jobs did not come." }));
  }
}

function forgetJobs() {
  recentJobs = [];
  update($("jobs"));
  update($("jobs-error"));
}

$("older").onclick = () => {
  jobsWanted *= 3;
  refreshJobs();
};

$("jobs").onclick = async ({ target }) => {
  if (!target.matches("button")) return;
  const job = recentJobs.find(each => each.id === target.closest("li").dataset.key);
  const view = await resultOf(job).catch(errorBox);
  clearOutputs($("played"));
  $("played").append(view);
  view.scrollIntoView({ block: "nearest" });
};
