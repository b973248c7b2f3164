// The chat itself: its turns, and what Send, Stop, Retry, Edit and New chat do to them.
"use strict";

const REDRAW_MILLISECONDS = 60;  // the browser often shares its cores with the model
const DOUBLE_CLICK_MILLISECONDS = 350;

let turns = loadChat(), clearedTurns = [];
let running = null;  // the AbortController of the answer that is under way
let turnsBeforeChange = null;  // while a Retry or an Edit is under way
let lastClickAt = -Infinity;

const actions = {
  retry: turn => start(turn.question, turns.indexOf(turn), turn),
  edit: (turn, question) => start(question, turns.indexOf(turn)),
};

// A Retry or an Edit gives up the old turns only once new text has come.
function save() {
  return saveChat(turnsBeforeChange && turns.length && !hasText(turns.at(-1)) ? turnsBeforeChange : turns);
}

function setTurns(changed) {
  turns = changed;
  closeLayers();
  drawTurns(turns, actions);
  $("restore").hidden = !clearedTurns.length;
  save();
}

function setRunning(controller) {
  running = controller;
  $("send").textContent = running ? "Stop" : "Send";
  document.body.classList.toggle("running", Boolean(running));
}

function returnToDraft(question) {
  $("message").value = [question, $("message").value].filter(Boolean).join("\n");
}

// Asks `question` in place of the turns from `index` on. Returns whether it could.
function start(question, index, replaced = null) {
  if (running || !checkSettings()) return false;
  showError("");
  $("message").focus();
  run(question, index, replaced);
  return true;
}

async function run(question, index, replaced) {
  const before = turns, earlier = turns.slice(0, index), turn = newTurn(question);
  let isDrawPending = false, failure = null;
  const draw = () => {
    isDrawPending = false;
    turnViews.get(turn).update();
    drawTurns(turns, actions);
  };
  const drawSoon = () => {
    if (!isDrawPending) setTimeout(() => requestAnimationFrame(() => turn.ending || draw()), REDRAW_MILLISECONDS);
    isDrawPending = true;
  };
  turnsBeforeChange = index < before.length ? before : null;
  setRunning(new AbortController());
  setTurns([...earlier, turn]);
  setFollowing(true);
  try {
    await answer(turn, earlier, replaced, running.signal, drawSoon);
  } catch (error) {
    failure = error;
    turn.ending = error.name === "AbortError" ? "stopped" : "interrupted";
  }
  turnsBeforeChange = null;
  setRunning(null);
  draw();
  if (turns.at(-1) !== turn) return;  // New chat was pressed
  const isUndone = failure && !hasText(turn), isEdit = !replaced && index < before.length;
  if (isUndone) {  // nothing came, so nothing is given up for it
    setTurns(before);
    if (isEdit) turnViews.get(before[index]).openEditor(question);
    else if (!replaced) returnToDraft(question);
  }
  if (turn.ending === "interrupted") report(failure, !isUndone || replaced ? "Retry" : isEdit ? "Replace" : "Send");
  save();
}

// `button` is the one that would try again.
function report(error, button) {
  showError(error.message + (error instanceof ConnectionLost && button ? ` Press ${button} once it is back.` : ""));
  if (!$("unlock").hidden) $("key").focus();
}

function send() {
  const question = $("message").value;
  if (question.trim() && start(question, turns.length)) $("message").value = "";
}

async function connect() {
  try {
    await currentModel();
    showError("");
    $("message").focus();
  } catch (error) {
    report(error);
  }
}

// Send and Stop are one button, so the second click of a double click would do the opposite of the first.
$("send").onclick = event => {
  const isPointer = event.detail > 0;
  const isSecond = event.detail > 1 || (isPointer && event.timeStamp - lastClickAt < DOUBLE_CLICK_MILLISECONDS);
  if (isPointer) lastClickAt = event.timeStamp;
  $("message").focus();
  if (isSecond) return;
  if (running) running.abort();
  else send();
};
$("message").onkeydown = event => {
  if (!isSubmit(event)) return;
  event.preventDefault();
  send();
};
document.onkeydown = event => {
  if (event.key !== "Escape" || event.isComposing || event.defaultPrevented) return;
  if ($("token").hidden) running?.abort();
  else closeLayers();
};
$("reset").onclick = () => {
  running?.abort();
  if (turns.some(hasText)) clearedTurns = turns.filter(hasText);
  setTurns([]);
  showError("");
  $("message").focus();
};
$("restore").onclick = () => {
  setTurns(clearedTurns);
  $("message").focus();
};
$("unlock").onsubmit = event => {
  event.preventDefault();
  apiKey = $("key").value.trim();
  connect();
};
// Someone who comes back to this tab may have restarted the server meanwhile. Any error can wait for a message.
window.onfocus = () => currentModel().catch(() => {});
// A phone may discard a hidden tab with no other event.
document.onvisibilitychange = () => save();
window.onbeforeunload = event => {
  if (!save() && turns.length) event.preventDefault();  // the browser then asks first
};

// The page may have been reloaded in the middle of an answer.
if (turns.length && !turns.at(-1).ending) {
  if (hasText(turns.at(-1))) turns.at(-1).ending = "interrupted";
  else returnToDraft(turns.pop().question);
}
showRoutes();
setTurns(turns);
connect();
