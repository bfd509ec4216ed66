// Each person is randomized once. The report is stored before it is sent, and the same report is resent after a
// failure or a reload. The page never displays it, because the next person may use the same screen.
import { guarantee, randomize } from "./randomize.js";
import { createReceipt, updateState } from "./state.js";

const REQUEST_TIMEOUT_MS = 15_000;

const getElement = (selector) => document.querySelector(selector);
const tabChannel = new BroadcastChannel("evenhand-form");
let displayedReceipt = null; // identifies the person whose state this tab displays
let activeSendCount = 0;
let hasSendFailed = false; // for the displayed receipt

function renderState(state) {
  if (state.answered || state.receipt !== displayedReceipt) getElement("form").reset();
  if (state.receipt !== displayedReceipt) hasSendFailed = false;
  displayedReceipt = state.receipt;
  const isUnconfirmed = state.unsent.some(({ receipt }) => receipt === state.receipt);
  const canRetry = isUnconfirmed && activeSendCount === 0;
  hasSendFailed ||= canRetry;
  let message = "";
  if (canRetry) message = "Your report is not known to have arrived. It is safe to try again.";
  else if (isUnconfirmed) message = "Sending your report.";
  else if (state.answered) message = "Thank you. Your randomized report has arrived, and your answers are erased.";
  getElement("#status").textContent = message;
  getElement("fieldset").disabled = getElement("#send").disabled = state.answered;
  // Once displayed, the retry button keeps its position, so that a second tap cannot hit another button. It is
  // deactivated with aria-disabled, because hiding or disabling it would remove its keyboard focus.
  getElement("#retry").hidden = !hasSendFailed;
  getElement("#retry").ariaDisabled = String(!canRetry);
  getElement("#retry").textContent = isUnconfirmed ? "Try again" : "Report sent";
  getElement("#next").hidden = !state.answered;
}

async function updateAndRenderState(change) {
  const state = await updateState(change);
  renderState(state);
  tabChannel.postMessage("changed");
  return state;
}

/** Apply `change` to the state, then send every unconfirmed report. */
async function updateAndSendReports(change) {
  const confirmed = new Set();
  activeSendCount += 1;
  try {
    for (const report of (await updateAndRenderState(change)).unsent) {
      const request = { method: "POST", body: JSON.stringify(report), signal: AbortSignal.timeout(REQUEST_TIMEOUT_MS) };
      const response = await fetch("reports", request).catch(() => null);
      if (response?.ok) confirmed.add(report.receipt);
    }
  } finally {
    activeSendCount -= 1;
  }
  await updateAndRenderState((state) => {
    state.unsent = state.unsent.filter(({ receipt }) => !confirmed.has(receipt));
  });
}

function renderStorageError() {
  getElement("#status").textContent =
    "This browser does not let the form remember who has answered. Allow site data, and load the page again.";
}

const sendUnconfirmedReports = () => updateAndSendReports(() => {}).catch(renderStorageError);

getElement("form").addEventListener("submit", (event) => {
  event.preventDefault();
  const answers = { sex: getElement("#sex").value, age: getElement("#age").value };
  const receipt = displayedReceipt;
  updateAndSendReports((state) => {
    if (state.answered || state.receipt !== receipt) return; // another tab submitted first
    state.answered = true;
    state.unsent.push({ receipt, ...randomize(answers) });
  }).catch(renderStorageError);
});

getElement("#next").addEventListener("click", () => {
  const receipt = displayedReceipt;
  updateAndRenderState((state) => {
    if (state.receipt === receipt) Object.assign(state, { receipt: createReceipt(), answered: false });
  }).catch(renderStorageError);
});

getElement("#retry").addEventListener("click", ({ currentTarget }) => {
  if (currentTarget.ariaDisabled !== "true") sendUnconfirmedReports();
});
tabChannel.addEventListener("message", () => updateState(() => {}).then(renderState, renderStorageError));
getElement("#guarantee").textContent = guarantee;
sendUnconfirmedReports();
