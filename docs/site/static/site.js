// If a table is wider than the page, its intervals wrap below their values, and on a desktop its font shrinks.
// If it is still too wide, a table of numbers scrolls, and each row of a table of prose becomes a card.
function fitTables() {
  const pageWidth = document.querySelector("article").clientWidth;
  for (const table of document.querySelectorAll("article table")) {
    const headings = [...table.querySelectorAll("thead th")].map((cell) => cell.textContent.trim());
    const nameColumn = Math.max(0, headings.findIndex((heading) => /^(method|system)$/i.test(heading)));
    const cells = table.querySelectorAll("td");
    for (const row of table.rows) row.cells[nameColumn]?.classList.add("row-name");
    for (const cell of cells) {
      const text = cell.textContent.trim();
      cell.dataset.heading = headings[cell.cellIndex] ?? "";
      cell.classList.add(text.length > 40 ? "long" : text.length < 8 ? "short" : "medium");
      if (!text) cell.classList.add("empty");
      if (!cell.querySelector(":not(p)") && /^[-+<\d.,[\]\s]+$/.test(text)) {
        cell.classList.add("figure");
        (cell.firstElementChild ?? cell).textContent = text.replace(", ", ",\u00a0");
      }
    }
    table.classList.remove("cards", "scrolls", "tight", "dense");
    table.classList.toggle("tight", table.offsetWidth > pageWidth);
    table.classList.toggle("dense", pageWidth > 800 && table.offsetWidth > pageWidth);
    const overflows = table.offsetWidth > pageWidth;
    const isPublished = table.previousElementSibling?.id.includes("published");
    const hasParagraphs = [...cells].some((cell) => cell.textContent.length > 120);
    const isNumeric = table.querySelectorAll(".figure").length >= table.querySelectorAll("td:not(.empty)").length / 2;
    if (isPublished || (isNumeric && !hasParagraphs)) {
      table.classList.toggle("scrolls", overflows);
    } else {
      const isCramped = pageWidth < 500 && headings.length > 2 && table.querySelector(".long") !== null;
      table.classList.toggle("cards", isCramped || overflows);
    }
  }
}

// A link may lead to a table inside a closed <details>.
function revealTarget() {
  const target = document.getElementById(decodeURIComponent(location.hash.slice(1)));
  const closed = target?.closest("details:not([open])");
  if (closed) closed.open = true;
  return target;
}

// The sidebar keeps its scroll position from the previous page, as long as this page's entry is visible.
function restoreSidebar() {
  const sidebar = document.querySelector(".sidebar-scroll"), entry = sidebar.querySelector(".current-page > a");
  sidebar.scrollTo({ top: Number(sessionStorage.getItem("sidebar")), behavior: "instant" });
  const sidebarBox = sidebar.getBoundingClientRect(), entryBox = entry?.getBoundingClientRect() ?? sidebarBox;
  if (entryBox.top < sidebarBox.top || entryBox.bottom > sidebarBox.bottom) {
    sidebar.scrollBy({ top: entryBox.top - sidebarBox.top - sidebarBox.height / 2, behavior: "instant" });
  }
  addEventListener("pagehide", () => sessionStorage.setItem("sidebar", sidebar.scrollTop));
}

// Back restores the scroll position, with the menu closed. The browser cannot do that by itself, since the tables
// change their height after the page has loaded.
function saveScrollState(event) {
  if (!event.target.closest("a[href]")) return;
  const open = [...document.querySelectorAll("details")].map((details) => details.open);
  history.replaceState({ top: scrollY, open }, "");
}

function restoreScrollState() {
  document.querySelector("#__navigation").checked = false;
  document.querySelectorAll("details").forEach((details, index) => (details.open ||= history.state?.open[index]));
  const target = revealTarget();
  fitTables();
  if (history.state) scrollTo({ top: history.state.top, behavior: "instant" });
  else target?.scrollIntoView({ behavior: "instant" });
}

let previousWidth = innerWidth;
addEventListener("DOMContentLoaded", fitTables);
addEventListener("DOMContentLoaded", restoreSidebar);
addEventListener("click", saveScrollState);
addEventListener("pageshow", () => setTimeout(restoreScrollState)); // after the browser restores the menu's checkbox
addEventListener("hashchange", restoreScrollState);
addEventListener("toggle", fitTables, true);
addEventListener("resize", () => {
  if (innerWidth !== previousWidth) fitTables(); // a phone also resizes when its address bar hides
  previousWidth = innerWidth;
});
