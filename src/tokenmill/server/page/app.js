// The conversation that is open, and the list of the others.

import { listModels, streamChat } from "./api.js";
import { attachments, listenForImages, setAttachments } from "./attachments.js";
import { element, quietButton } from "./elements.js";
import { ReplyView, userView } from "./message.js";
import { onSettingsClosed, openSettings, sampling, settings } from "./settings.js";
import { allConversations, deleteConversation, saveConversation } from "./storage.js";

const MODEL_KEY = "tokenmill.model";
const REDRAW_MILLISECONDS = 50;
const SAVE_MILLISECONDS = 2000;
const byId = (id) => document.getElementById(id);
const [draft, picker, scroller] = ["draft", "model", "scroller"].map(byId);

let current; // { id, updated, messages }
let models = [];
let running = null; // the AbortController of the reply in progress

function notify(error) {
  Object.assign(byId("notice"), { textContent: error?.message ?? "", hidden: !error });
  if (error?.status === 401) openSettings();
}

async function save(conversation) {
  conversation.updated = Date.now();
  await saveConversation(conversation).catch((error) => notify(new Error(`It could not be saved: ${error.message}`)));
}

async function showList() {
  const conversations = (await allConversations()).sort((a, b) => b.updated - a.updated);
  const entries = conversations.map((conversation) => {
    const title = conversation.messages[0].content.slice(0, 80) || "Untitled";
    const isOpen = conversation.id === current.id;
    const link = quietButton(title, () => open(isOpen ? current : conversation), { ariaCurrent: isOpen ? "true" : null });
    return element("li", {}, link, quietButton("\u00d7", () => remove(conversation, title), { ariaLabel: `Delete ${title}` }));
  });
  byId("conversations").replaceChildren(...entries);
}

async function remove(conversation, title) {
  if (!confirm(`Delete "${title}"?`)) return;
  if (conversation.id === current.id) {
    current.deleted = true;
    open();
  }
  await deleteConversation(conversation.id);
  await showList();
}

// Returns the view of the last message.
function showMessages() {
  const views = current.messages.map((message) =>
    message.role === "user" ? { root: userView(message) } : new ReplyView(message, regenerate),
  );
  views.forEach((view) => view.update?.(false));
  if (views.at(-1)?.regenerate) views.at(-1).regenerate.hidden = Boolean(running);
  byId("messages").replaceChildren(...views.map((view) => view.root));
  scroller.scrollTop = scroller.scrollHeight;
  return views.at(-1);
}

function open(conversation) {
  if (conversation !== current || !conversation) {
    running?.abort();
    current = conversation ?? { id: crypto.getRandomValues(new Uint32Array(2)).join("-"), messages: [] };
    history.replaceState(null, "", `#${current.id}`);
    notify(null);
    showMessages();
    showList().catch(notify);
  }
  byId("menu").ariaExpanded = false;
  draft.focus();
}

function setRunning(controller) {
  running = controller;
  byId("send").hidden = Boolean(controller);
  byId("stop").hidden = !controller;
  byId("status").textContent = controller ? "Replying" : "The reply has ended";
}

function contentOf({ content, images }) {
  if (!images?.length) return content;
  return [...images.map((url) => ({ type: "image_url", image_url: { url } })), { type: "text", text: content }];
}

function requestFor(messages) {
  const { system } = settings();
  const turns = messages.map((one) => ({ role: one.role, content: contentOf(one), reasoning_content: one.reasoning || null }));
  return { model: picker.value, messages: [...(system ? [{ role: "system", content: system }] : []), ...turns], ...sampling() };
}

// Adds an event to the reply. `clock` holds when the request began and when its first token came.
function take(reply, event, clock) {
  const [choice] = event.choices;
  const { figures } = reply;
  reply.content += choice?.delta.content ?? "";
  reply.reasoning += choice?.delta.reasoning_content ?? "";
  if (choice?.finish_reason === "length") figures.ending = "cut at the length limit";
  clock.first ??= performance.now();
  figures.firstTokenSeconds = (clock.first - clock.began) / 1000;
  figures.tokens = event.usage.completion_tokens;
  const seconds = (performance.now() - clock.first) / 1000;
  if (seconds > 0) figures.tokensPerSecond = (figures.tokens - 1) / seconds;
}

// Streams a reply to `messages`. Returns false if the request failed before any of it came, and changes nothing then.
async function answer(messages) {
  const conversation = current;
  const before = conversation.messages;
  const reply = { role: "assistant", content: "", reasoning: "", figures: { model: picker.value } };
  const clock = { began: performance.now() };
  conversation.messages = [...messages, reply];
  notify(null);
  setRunning(new AbortController());
  const view = showMessages();
  const redraw = (isStreaming) => {
    const follows = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 40;
    view.update(isStreaming);
    if (follows) scroller.scrollTop = scroller.scrollHeight;
  };
  const timers = [
    setInterval(() => redraw(true), REDRAW_MILLISECONDS),
    setInterval(() => reply.figures.tokens && save(conversation), SAVE_MILLISECONDS),
  ];
  try {
    for await (const event of streamChat(requestFor(messages), settings().key, running.signal)) take(reply, event, clock);
  } catch (error) {
    reply.figures.ending = error.name === "AbortError" ? "stopped" : "failed";
    if (error.name !== "AbortError") notify(error);
  }
  timers.forEach(clearInterval);
  setRunning(null);
  const isKept = reply.figures.ending !== "failed" || Boolean(reply.figures.tokens);
  if (!isKept) conversation.messages = before;
  if (isKept && conversation === current) {
    view.regenerate.hidden = false;
    redraw(false);
  } else {
    showMessages();
  }
  if (isKept && !conversation.deleted) await save(conversation);
  showList().catch(notify);
  return isKept;
}

function regenerate() {
  draft.focus();
  if (!running) answer(current.messages.slice(0, -1));
}

function setDraft(text) {
  draft.value = text;
  fitDraft();
}

function fitDraft() {
  draft.style.height = "auto";
  draft.style.height = `${draft.scrollHeight + 2}px`;
}

async function send(event) {
  event.preventDefault();
  const images = await attachments();
  const content = draft.value;
  if (running || !(content.trim() || images.length)) return;
  setDraft("");
  setAttachments([]);
  draft.focus();
  if (await answer([...current.messages, { role: "user", content, images }])) return;
  setDraft(content + draft.value);
  setAttachments([...images, ...(await attachments())]);
}

function showAttachButton() {
  byId("attach").hidden = !models.find((model) => model.id === picker.value)?.vision;
}

async function showModels() {
  models = await listModels(settings().key);
  const names = models.map((model) => model.id);
  picker.replaceChildren(...names.map((name) => new Option(name, name, false, name === localStorage.getItem(MODEL_KEY))));
  showAttachButton();
  notify(names.length ? null : new Error("This server has no model that chats."));
}

byId("composer").addEventListener("submit", send);
byId("stop").addEventListener("click", () => (running?.abort(), draft.focus()));
byId("new").addEventListener("click", () => open());
byId("open-settings").addEventListener("click", openSettings);
byId("menu").addEventListener("click", ({ target }) => (target.ariaExpanded = target.ariaExpanded !== "true"));
picker.addEventListener("change", () => localStorage.setItem(MODEL_KEY, picker.value));
picker.addEventListener("change", showAttachButton);
listenForImages(notify);
draft.addEventListener("input", fitDraft);
draft.addEventListener("keydown", (event) => {
  const hasKeyboard = !matchMedia("(pointer: coarse)").matches; // on a phone, Enter is the only way to a new line
  if (event.key === "Enter" && !event.shiftKey && !event.isComposing && hasKeyboard) send(event);
});
addEventListener("keydown", (event) => event.key === "Escape" && !byId("settings").open && running?.abort());
onSettingsClosed(() => picker.length || showModels().catch((error) => notify(new Error(error.message))));

const stored = await allConversations().catch(() => []);
open(stored.find((conversation) => `#${conversation.id}` === location.hash));
await showModels().catch(notify);
