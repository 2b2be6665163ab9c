// Builds elements. Strings among the children become text nodes, and never markup.

export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

export function quietButton(label, onclick, properties = {}) {
  return element("button", { type: "button", className: "quiet", onclick, ...properties }, label);
}

export function copyButton(getText) {
  const button = quietButton("Copy", async () => {
    await navigator.clipboard.writeText(getText());
    button.textContent = "Copied";
    setTimeout(() => (button.textContent = "Copy"), 1500);
  });
  button.hidden = !navigator.clipboard; // which browsers give only to localhost and HTTPS
  return button;
}
