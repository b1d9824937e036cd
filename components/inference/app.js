// The controls are the only state that the user changes. `synchronize` makes one request at a time until
// the picture is that of the controls, and Download is enabled only then.

const element = (id) => document.getElementById(id);
const ADULT_AGE = Number(document.body.dataset.adultAge);
const PROGRESS_INTERVAL_MS = 500;

// The last response of each step: {key, value} or {key, error}. `key` identifies the request's inputs.
const results = { upload: null, options: null, preview: null };
let activity = ""; // What the running request does.
let notice = ""; // An error that is not a step's result. It lasts until a control changes.
let expiryTimer;
let hasChosenAge = false;

async function request(method, path, body) {
  const response = await fetch(path, { method, body }).catch(() => {
    throw new Error("The server does not respond. Start faceage app, and choose the file again.");
  });
  if (response.ok) return response;
  if (response.status === 400) throw new Error((await response.json()).error);
  throw new Error(`The server failed with status ${response.status}. Its terminal shows the cause.`);
}

const post = (path, controls) => request("POST", path, JSON.stringify(controls));
const getFile = () => element("file").files[0] ?? null;
const getUploadControls = () => ({ model: Number(element("model").value), upload: results.upload?.value?.id });
const getAllControls = () => ({
  ...getUploadControls(),
  face: element("face").value,
  age: Number(element("age").value),
  source_age: element("source-age").value === "" ? null : Number(element("source-age").value),
});

// Each step needs the results of those before it.
const STEPS = [
  {
    name: "upload",
    getKey: getFile,
    describe: () => `Reading ${getFile()?.name ?? "the file"}…`,
    async run(file) {
      if (!file) return null;
      const response = await request("PUT", `uploads?name=${encodeURIComponent(file.name)}`, file);
      const upload = await response.json();
      expiryTimer = setTimeout(() => expire(file), upload.ttl_seconds * 1000);
      return upload;
    },
  },
  {
    name: "options",
    getKey: () => JSON.stringify(getUploadControls()),
    describe: () => (getFile() ? `Finding the faces in ${getFile().name}…` : "Loading the model…"),
    async run(key) {
      const options = await (await post("options", JSON.parse(key))).json();
      if (key === this.getKey()) offerOptions(options);
      return options;
    },
  },
  {
    name: "preview",
    getKey: () => (getFile() && !findInvalidControl() ? JSON.stringify(getAllControls()) : null),
    describe: () => "Updating…",
    async run(key) {
      if (!key) return null;
      return { controls: JSON.parse(key), ...(await (await post("preview", JSON.parse(key))).json()) };
    },
  },
];

/** Returns the first step whose result is outdated or an error, or undefined if there is none. */
function findUnfinishedStep() {
  return STEPS.find((step) => !isCurrent(step) || results[step.name].error);
}

function isCurrent(step) {
  return results[step.name] !== null && results[step.name].key === step.getKey();
}

async function synchronize() {
  let step;
  while (!activity && (step = findUnfinishedStep()) && !isCurrent(step)) {
    const key = step.getKey();
    const result = await runActivity(step.describe(), () => step.run(key));
    results[step.name] = { key, ...result };
  }
  render();
}

/** Shows `description` and the progress of a video while `action` runs. Returns {value} or {error}. */
async function runActivity(description, action) {
  activity = description;
  render();
  const timer = setInterval(async () => {
    const id = results.upload?.value?.id;
    const progress = id && (await fetch(`uploads/${id}`).then((response) => response.json(), () => null));
    if (!progress || !activity.startsWith(description)) return;
    activity = `${description} Frame ${progress.done}${progress.total ? ` of ${progress.total}` : ""}`;
    render();
  }, PROGRESS_INTERVAL_MS);
  try {
    return { value: await action() };
  } catch (error) {
    return { error: error.message };
  } finally {
    clearInterval(timer);
    activity = "";
  }
}

/** Fills the face list, and moves the target age only if the model does not support it. */
function offerOptions({ ages, default_age, face_count = 0, largest_face }) {
  const previousFace = element("face").value;
  const faces = Array.from({ length: face_count }, (_, index) => new Option(`Face ${index + 1}`, index + 1));
  element("face").replaceChildren(...faces, ...(face_count > 1 ? [new Option("All faces", "all")] : []));
  element("face").value = previousFace;
  if (!element("face").value) element("face").value = largest_face;
  const chosenAge = Number(element("age").value);
  const age = hasChosenAge && ages.includes(chosenAge) ? chosenAge : default_age;
  element("age").value = findNearest(ages, age);
}

function findNearest(ages, age) {
  return ages.reduce((best, other) => (Math.abs(other - age) < Math.abs(best - age) ? other : best));
}

function formatRanges(ages) {
  const starts = ages.filter((age) => !ages.includes(age - 1));
  const ends = ages.filter((age) => !ages.includes(age + 1));
  return starts.map((start, index) => `${start} to ${ends[index]}`).join(", or ");
}

function findInvalidControl() {
  const ages = results.options?.value?.ages;
  if (ages && (element("age").value === "" || !ages.includes(Number(element("age").value)))) {
    return `Enter a target age from ${formatRanges(ages)}.`;
  }
  const sourceAge = element("source-age");
  return sourceAge.validity.valid ? "" : `Enter a present age from 0 to ${sourceAge.max}, or leave it empty.`;
}

function render() {
  const step = findUnfinishedStep();
  const hasOptions = !step || step.name === "preview";
  const stepError = step && isCurrent(step) ? results[step.name].error : "";
  const error = notice || stepError || (hasOptions ? findInvalidControl() : "");
  const preview = hasOptions && !error ? results.preview?.value : null;
  const isSameInput = preview && Object.entries(getUploadControls()).every(([key, value]) => preview.controls[key] === value);

  element("status").textContent = error || activity;
  element("status").classList.toggle("error", Boolean(error));
  element("drop-zone").hidden = Boolean(isSameInput);
  element("result").hidden = !isSameInput;
  element("result").classList.toggle("stale", Boolean(step));
  element("download").disabled = !isSameInput || Boolean(step) || Boolean(activity);
  element("face").disabled = !hasOptions || !getFile();
  renderAges(results.options?.value);
  if (isSameInput) renderPreview(preview);
}

function renderAges(options) {
  element("slider").disabled = element("age").disabled = !options;
  element("ages").textContent = "";
  if (!options) return;
  const { ages, is_video } = options;
  const age = findNearest(ages, Number(element("age").value));
  // The slider's value is an index, so that it skips the ages between two ranges.
  Object.assign(element("slider"), { max: ages.length - 1, value: ages.indexOf(age), ariaValueText: age });
  Object.assign(element("age"), { min: ages[0], max: ages.at(-1) });
  const notes = [`Supported ages: ${formatRanges(ages)}.`];
  if (ages[0] < ADULT_AGE) {
    notes.push(`Under ${ADULT_AGE} the result is only a head: a child's face is never put on a body.`);
  }
  if (is_video) notes.push(`One frame is shown. A video is never aged to under ${ADULT_AGE}.`);
  element("ages").textContent = notes.join(" ");
}

function renderPreview({ controls, markers, ...images }) {
  for (const [id, url] of Object.entries(images)) {
    if (url && element(id).getAttribute("src") !== url) element(id).src = url;
  }
  element("mask-figure").hidden = !images.mask;
  const origin = controls.source_age === null ? "" : ` from ${controls.source_age}`;
  element("caption").textContent = `At ${controls.age}${origin} (synthetic)`;
  const labels = markers.map(({ number, x, y }) => {
    const label = Object.assign(document.createElement("span"), { textContent: number });
    Object.assign(label.style, { left: `${100 * x}%`, top: `${100 * y}%` });
    label.classList.toggle("selected", ["all", String(number)].includes(controls.face));
    return label;
  });
  element("markers").replaceChildren(...labels);
}

/** Deletes the previous upload, which also stops the server's work on it. */
function discardUpload() {
  const id = results.upload?.value?.id;
  if (id) fetch(`uploads/${id}`, { method: "DELETE", keepalive: true }).catch(() => {});
  clearTimeout(expiryTimer);
  results.upload = null;
  element("face").replaceChildren();
}

function expire(file) {
  if (file !== getFile()) return;
  element("file").value = "";
  discardUpload();
  notice = `${file.name} has expired, and was deleted. Choose it again.`;
  synchronize();
}

async function download() {
  const { error } = await runActivity("Preparing the download…", async () => {
    const response = await post("download", results.preview.value.controls);
    const name = decodeURIComponent(response.headers.get("Content-Disposition").split("''")[1]);
    const href = URL.createObjectURL(await response.blob());
    Object.assign(document.createElement("a"), { href, download: name }).click();
    setTimeout(() => URL.revokeObjectURL(href), 60_000);
  });
  // If the file was replaced meanwhile, the error is only that of the cancellation.
  if (error && isCurrent(STEPS[0])) notice = error;
  synchronize();
}

function handleInput({ target }) {
  notice = "";
  if (target.id === "file") discardUpload();
  if (target.id === "slider") element("age").value = results.options.value.ages[target.value];
  hasChosenAge ||= target.id === "slider" || target.id === "age";
  synchronize();
}

element("controls").addEventListener("input", handleInput);
element("controls").addEventListener("submit", (event) => event.preventDefault());
element("download").addEventListener("click", download);
addEventListener("dragover", (event) => event.preventDefault());
addEventListener("drop", (event) => {
  event.preventDefault();
  const [file] = event.dataTransfer.files;
  if (!file) return;
  const selection = new DataTransfer();
  selection.items.add(file);
  element("file").files = selection.files;
  handleInput({ target: element("file") });
});
addEventListener("pagehide", discardUpload);
addEventListener("pageshow", synchronize);
