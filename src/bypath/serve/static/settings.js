// The settings panel. Apart from the system prompt, a control's id is the name of its field in a request.
"use strict";

const SETTINGS = [...$("settings").querySelectorAll("input, select, textarea")];
const NUMBERS = SETTINGS.filter(control => control.type === "number");

function showSettings(isShown) {
  $("settings").hidden = !isShown;
  $("open").ariaExpanded = isShown;
}

// Returns whether they can be sent. If not, it leads the user to the one at fault.
function checkSettings() {
  const wrong = NUMBERS.find(input => !input.validity.valid);
  if (!wrong) return true;
  showSettings(true);
  showError(`${wrong.labels[0].textContent.trim()}: ${wrong.validationMessage}`);
  wrong.focus();
  return false;
}

function samplingFields() {
  return Object.fromEntries(NUMBERS.filter(input => input.value).map(input => [input.id, input.valueAsNumber]));
}

function chatFields(messages) {
  const system = $("system").value, effort = $("reasoning_effort").value;
  const opening = system.trim() ? [{role: "system", content: system}] : [];
  return {messages: [...opening, ...messages], ...(effort && {reasoning_effort: effort})};
}

$("open").onclick = () => showSettings($("settings").hidden);
