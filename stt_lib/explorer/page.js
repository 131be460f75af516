// Shows the HTML that page.py renders, and sends the user's actions to actions.py. All state is in the kernel.

const CHUNK_BYTES = 4e6; // Jupyter drops the connection on a message of more than 10 MB
const ACKNOWLEDGEMENT_TIMEOUT_MS = 3000;
const KERNEL_LOST = "The kernel has stopped or was restarted, so this page no longer works. Run its cell again. Your marks are kept.";
const KERNEL_TIMED_OUT = "The kernel does not answer. It may be busy with another cell. If it was restarted, run this cell again. Your marks are kept.";

// Updates the children of `parent` in place to match those of `newParent`, so that focus and partly typed text survive.
function patchChildren(parent, newParent) {
  const newNodes = [...newParent.childNodes];
  while (parent.childNodes.length > newNodes.length) parent.lastChild.remove();
  newNodes.forEach((newNode, index) => {
    const node = parent.childNodes[index];
    if (!node) parent.append(newNode);
    else if (node.nodeName !== newNode.nodeName || node.type !== newNode.type) node.replaceWith(newNode);
    else if (node.attributes) patchElement(node, newNode);
    else node.nodeValue = newNode.nodeValue;
  });
}

function patchElement(element, newElement) {
  const [oldDefault, oldVersion, newValue] = [element.defaultValue, element.dataset.version, newElement.value];
  for (const { name } of [...element.attributes]) {
    if (name !== "open" && !newElement.hasAttribute(name)) element.removeAttribute(name);
  }
  for (const { name, value } of newElement.attributes) {
    if (element.getAttribute(name) !== value) element.setAttribute(name, value);
  }
  patchChildren(element, newElement);
  const isActiveSlider = element.type === "range" && element === document.activeElement;
  const hasChanged = element.defaultValue !== oldDefault || element.dataset.version !== oldVersion;
  if (element.nodeName === "SELECT" || (hasChanged && !isActiveSlider)) element.value = newValue;
}

// Shows an alert when the kernel cannot answer. Call the returned function for each message that is sent.
function monitorKernel(model, root) {
  const alert = root.appendChild(document.createElement("p"));
  alert.className = "notice error kernel-alert";
  alert.role = "alert";
  let timer;
  function setAlert(text) {
    alert.textContent = text;
    root.classList.toggle("disconnected", text === KERNEL_LOST);
    if (text) root.querySelector("dialog")?.close();
  }
  model.on("msg:custom", () => {
    timer = clearTimeout(timer);
    setAlert("");
  });
  // JupyterLab reports a restart at once. In other front ends, only the timeout detects it.
  model.on("comm_live_update", () => setAlert(KERNEL_LOST));
  return () => {
    timer ??= setTimeout(() => setAlert(alert.textContent || KERNEL_TIMED_OUT), ACKNOWLEDGEMENT_TIMEOUT_MS);
  };
}

// Records that the kernel knows these values, so that any other value that it renders counts as a change.
function markAsSent(...fields) {
  for (const field of fields) field.defaultValue = field.value;
}

function render({ model, el: root }) {
  root.classList.add("stt-explorer", "mathjax_ignore");
  const listeners = new AbortController();
  const addListener = (target, type, handler, capture = true) => target.addEventListener(type, handler, { signal: listeners.signal, capture });
  const expectAcknowledgement = monitorKernel(model, root);
  const sections = new Map(model.get("sections").map((name) => [name, root.appendChild(document.createElement("div"))]));
  const staleSections = new Set(sections.keys());
  let isPointerDown = false;
  let lastNoticeId;

  function updateSections() {
    if (isPointerDown) return; // nothing may move between the press and the release of a click
    for (const name of staleSections) {
      const template = document.createElement("template");
      template.innerHTML = model.get(name).trim();
      patchChildren(sections.get(name), template.content);
    }
    const dialog = staleSections.has("dialog") && root.querySelector("dialog:not([open])");
    const notice = root.querySelector("[data-notice-id]");
    staleSections.clear();
    if (dialog?.isConnected) dialog.showModal();
    if (notice && notice.dataset.noticeId !== lastNoticeId) notice.scrollIntoView({ block: "nearest" });
    lastNoticeId = notice?.dataset.noticeId;
  }

  function sendAction(action, source, extra = {}, buffers = []) {
    let message = {};
    for (const field of root.querySelectorAll("[name]")) message[field.name] = field.value;
    for (let element = source; element !== root; element = element.parentElement) message = { ...element.dataset, ...message };
    expectAcknowledgement();
    model.send({ ...message, value: source.value, ...extra, action }, undefined, buffers);
  }

  async function uploadFile(input) {
    const [file] = input.files;
    const content = await file.arrayBuffer();
    input.value = ""; // or else choosing the same file again would fire no change event
    for (let start = 0, isLast = false; !isLast; start += CHUNK_BYTES) {
      isLast = start + CHUNK_BYTES >= content.byteLength;
      sendAction("upload", input, { name: file.name, start, isLast }, [content.slice(start, start + CHUNK_BYTES)]);
    }
  }

  function handleClick({ target }) {
    if (target.matches(".full-image img")) target.parentElement.classList.toggle("actual-size");
    const button = target.closest("button");
    if (button?.matches("[data-upload]")) button.nextElementSibling.click();
    const action = button?.dataset.action;
    if (!action) return;
    sendAction(action, button);
    if (button.closest(".section-bottom_bar")) sections.get("top_bar").scrollIntoView({ block: "nearest" });
    if (action !== "use_result" && action !== "set_reference") return;
    const [reference, text] = root.querySelectorAll("[name=reference], [name=text]");
    if (action === "use_result") text.value = "";
    reference.value = button.closest("[data-name]").dataset.name;
    markAsSent(reference, text);
    text.focus();
  }

  function handleKeyDown(event) {
    // JupyterLab listens on the document. It would run its shortcuts, and cancel the arrow keys and line breaks.
    event.stopPropagation();
    const { target, key } = event;
    if (target.nodeName !== "VIDEO") target.closest("dialog")?.querySelector(`[data-key="${CSS.escape(key)}"]`)?.click();
    if (key === "Enter" && !event.isComposing && target.dataset.enter) {
      markAsSent(target);
      sendAction(target.dataset.enter, target);
    }
  }

  function handleChange({ target }) {
    if (target.files?.length) uploadFile(target);
    if (!target.dataset.change || target.value === target.defaultValue) return;
    if (target.nodeName !== "SELECT") markAsSent(target);
    sendAction(target.dataset.change, target);
  }

  function handleClose({ target }) {
    target.querySelector("video")?.pause();
    sendAction("close_dialog", target);
  }

  function handlePointerUp() {
    setTimeout(() => {
      isPointerDown = false;
      updateSections();
    });
  }

  for (const [name, section] of sections) {
    section.className = `section-${name}`;
    model.on(`change:${name}`, () => {
      staleSections.add(name);
      updateSections();
    });
  }
  addListener(root, "pointerdown", ({ target, button }) => (isPointerDown = !button && !!target.closest("button, [type=range]")));
  addListener(window, "pointerup", handlePointerUp);
  addListener(window, "pointercancel", handlePointerUp);
  addListener(root, "click", handleClick);
  addListener(root, "keydown", handleKeyDown, false);
  addListener(root, "change", handleChange);
  addListener(root, "close", handleClose);
  updateSections();
  return () => listeners.abort();
}

export default { render };
