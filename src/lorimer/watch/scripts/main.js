// This script runs last. It fetches the view that the address names, and keeps it up to date.

const POLL_MILLISECONDS = 1500;
const TYPING_MILLISECONDS = 200;
const MAX_REMEMBERED_VIEWS = 20;
// A change to one of these fields opens another page. Any other only changes what the page shows.
const PAGE_FIELDS = ["view", "id", "page", "after"];
const FILTER_FIELDS = "q in within task harness outcome min max ending from step order only spread a b".split(" ");

const main = document.querySelector("main");
const refreshButton = document.querySelector("#refresh");

// This is the view on the screen: its address, its page's name, and the server's answer.
let shown = null;
// Back shows a view as it was left. These are keyed by address.
const leftViews = new Map();
// Each navigation has a number, so that a slow answer cannot replace a later one.
let navigationNumber = 0;
let isNavigating = false;
let typingTimer = null;
let typedControl = null;

async function fetchJson(path) {
  const response = await fetch(path);
  if (!response.ok) {
    throw new Error(`${path} gave ${response.status}`);
  }
  return response.json();
}

function fetchView(changes = {}) {
  return fetchJson(`view?${formatAddress(changes).slice(1)}`);
}

function drawView(view, { sparesReader }) {
  const isHeldBack = patchChildren(main, parseHtml(view.html), { sparesReader });
  refreshButton.hidden = !isHeldBack;
  for (const slot of main.querySelectorAll("[data-episode]:empty")) {
    slot.append(drawEpisodeView(view.episodes[slot.dataset.episode], { isShaped: view.isShaped }));
  }
  for (const control of main.querySelectorAll(".filters [name]")) {
    if (control.value !== readAddress(control.name)) {
      control.value = readAddress(control.name);
    }
  }
  showReadings();

  // What stands on the screen is older than this answer if a change was held back.
  shown = { ...shown, view, drawnView: isHeldBack ? shown.drawnView : view };
  document.title = `${view.title} · Lorimer`;
}

function rememberShownView() {
  const focusedLink = main.contains(document.activeElement) && document.activeElement.getAttribute("href");
  leftViews.delete(shown.address);
  leftViews.set(shown.address, { view: shown.drawnView, scrollY, focusedLink });
  if (leftViews.size > MAX_REMEMBERED_VIEWS) {
    leftViews.delete(leftViews.keys().next().value);
  }
}

function focusHeading() {
  const heading = main.querySelector("h2");
  heading.tabIndex = -1;
  heading.focus({ preventScroll: true });
}

// Put the reader where they left this page, or else at what they searched for, or at its top.
function enterPage(left, isFirstPage) {
  const firstMatch = revealMatches(main, readSearchedText());
  const links = [...main.querySelectorAll("a")];
  const leftLink = links.find((link) => link.getAttribute("href") === left?.focusedLink);
  if (leftLink) {
    leftLink.focus({ preventScroll: true });
  } else if (!isFirstPage) {
    focusHeading();
  }
  scrollTo(0, left?.scrollY ?? 0);

  if (firstMatch && !left && firstMatch.getBoundingClientRect().bottom > innerHeight) {
    scrollTo(0, firstMatch.getBoundingClientRect().top - innerHeight / 2);
  }
}

function readSearchedText() {
  return readAddress("view") === "episode" ? readAddress("q") : "";
}

function highlightSearch() {
  highlightMatches(main, readSearchedText());
}

function markCurrentTab() {
  for (const tab of document.querySelectorAll("nav a")) {
    const isCurrent = tab.dataset.views.split(" ").includes(readAddress("view") || "overview");
    tab.setAttribute("aria-current", isCurrent ? "page" : "false");
  }
}

// Show the view at the present address.
async function navigate() {
  navigationNumber += 1;
  const ownNumber = navigationNumber;
  const address = formatAddress({});
  const page = PAGE_FIELDS.map(readAddress).join("/");
  const isNewPage = page !== shown?.page;
  const left = isNewPage ? leftViews.get(address) : undefined;
  isNavigating = true;
  main.setAttribute("aria-busy", "true");

  const view = left?.view ?? (await fetchView().catch(() => null));
  if (ownNumber !== navigationNumber) {
    return;
  }
  isNavigating = false;
  if (!view) {
    return; // The next poll tries again.
  }

  const isFirstPage = shown === null;
  const isTyping = document.activeElement.matches(".filters [name]") && readAddress("view") === shown?.name;
  const hadFocus = main.contains(document.activeElement);
  if (shown && isNewPage) {
    rememberShownView();
  }
  if (isNewPage && !isTyping) {
    main.replaceChildren();
  }
  shown = { address, page, name: readAddress("view") };
  drawView(view, { sparesReader: false });
  markCurrentTab();
  main.removeAttribute("aria-busy");

  if (isNewPage && !isTyping) {
    enterPage(left, isFirstPage);
  } else if (hadFocus && !main.contains(document.activeElement)) {
    focusHeading();
  }
}

// Fetch the shown view again, and change what the reader is not using.
async function update() {
  const ownNumber = navigationNumber;
  const view = await fetchView(shown.view.pinned);
  if (ownNumber === navigationNumber) {
    drawView(view, { sparesReader: true });
    highlightSearch();
  }
}

async function pollOnce() {
  const status = await fetchJson("status");
  patchChildren(document.querySelector("#status"), parseHtml(status.html), { sparesReader: true });
  if (isNavigating) {
    return;
  }

  if (shown?.address !== formatAddress({})) {
    await navigate();
  } else if (!shown.view.isFinal && status.version !== shown.view.version) {
    await update();
  } else if (!refreshButton.hidden) {
    drawView(shown.view, { sparesReader: true }); // The reader may have left the list since.
  }
}

async function keepPolling() {
  const offlineNotice = document.querySelector("#offline");
  try {
    if (!document.hidden) {
      await pollOnce();
      offlineNotice.hidden = true;
    }
  } catch (error) {
    offlineNotice.hidden = false;
    console.warn(error);
  }
  setTimeout(keepPolling, POLL_MILLISECONDS);
}

// A filter changes the address at once. The view follows when the typing pauses.
main.addEventListener("input", ({ target }) => {
  if (target.matches(".filters [name]")) {
    const isTextField = target instanceof HTMLInputElement;
    const changes = { [target.name]: target.value, page: "", after: "" };
    leftViews.delete(formatAddress(changes));
    changeAddress(changes, { replace: isTextField && target === typedControl });
    typedControl = target;
  }
});
main.addEventListener("focusout", () => {
  typedControl = null;
});

// A link opens its view afresh. Only Back and Forward restore one.
document.addEventListener("click", ({ target }) => {
  leftViews.delete(target.closest("a")?.getAttribute("href"));
});

// An episode draws a folded part only when that is opened.
for (const type of ["toggle", "click"]) {
  main.addEventListener(type, () => requestAnimationFrame(highlightSearch), { capture: true });
}

refreshButton.addEventListener("click", () => {
  drawView(shown.view, { sparesReader: false });
  focusHeading();
  const list = main.querySelector("[data-list]");
  if (list.getBoundingClientRect().top < 0) {
    list.scrollIntoView();
  }
});

history.scrollRestoration = "manual";
watchAddress([...PAGE_FIELDS, ...FILTER_FIELDS], () => {
  const isTyping = document.activeElement.matches(".filters input");
  navigationNumber += 1;
  isNavigating = true;
  clearTimeout(typingTimer);
  typingTimer = setTimeout(navigate, isTyping ? TYPING_MILLISECONDS : 0);
});
keepPolling();
