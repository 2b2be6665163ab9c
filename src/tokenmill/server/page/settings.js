// The settings, which the dialog's form holds and localStorage keeps.

const KEY = "tokenmill.settings";
const dialog = document.getElementById("settings");
const form = dialog.querySelector("form");

export const settings = () => Object.fromEntries(new FormData(form));
export const openSettings = () => dialog.open || dialog.showModal();
export const onSettingsClosed = (action) => dialog.addEventListener("close", action);

// Returns the fields of a request. An empty one is left to the model.
export function sampling() {
  const given = [...form.querySelectorAll("[type=number], [name=reasoning_effort]")].filter((field) => field.value);
  return Object.fromEntries(given.map((field) => [field.name, field.type === "number" ? field.valueAsNumber : field.value]));
}

function applyTheme() {
  document.documentElement.dataset.theme = settings().theme;
}

for (const [name, value] of Object.entries(JSON.parse(localStorage.getItem(KEY) ?? "{}"))) {
  if (form.elements[name]) form.elements[name].value = value;
}
applyTheme();
form.addEventListener("input", () => {
  localStorage.setItem(KEY, JSON.stringify(settings()));
  applyTheme();
});
