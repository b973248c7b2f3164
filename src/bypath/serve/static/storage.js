// The chat, the draft and the settings survive a reload. They are in sessionStorage, so they go with the tab.
"use strict";

const STORAGE_KEY = "bypath-chat-1";  // a new shape of turn needs a new number
const STORED_CONTROLS = [...SETTINGS, $("message")];

// Returns whether it was stored.
function saveChat(turns) {
  const values = Object.fromEntries(STORED_CONTROLS.map(control => [control.id, control.value]));
  // Routes are large and a tab has about 5 MB, so the older ones are the first to go.
  return [turns.length, 1, 0].some(kept => {
    const lighter = turns.map((turn, at) => at < turns.length - kept ? {...turn, routing: null} : turn);
    try {
      sessionStorage.setItem(STORAGE_KEY, JSON.stringify({turns: lighter, values, showsRoutes: $("routing").checked}));
      return true;
    } catch {
      return false;
    }
  });
}

// Fills the controls, and returns the turns.
function loadChat() {
  try {
    const {turns, values, showsRoutes} = JSON.parse(sessionStorage.getItem(STORAGE_KEY));
    for (const control of STORED_CONTROLS) control.value = values[control.id] ?? "";
    $("routing").checked = showsRoutes;
    return turns.filter(turn => [turn.question, turn.content, turn.reasoning].every(text => typeof text === "string"));
  } catch {  // nothing is stored, or the browser forbids storage
    return [];
  }
}
