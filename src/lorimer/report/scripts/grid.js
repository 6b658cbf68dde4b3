// This script makes a table of buttons one tab stop, inside which the arrow keys move.

// Return the button that a key leads to, or undefined if there is none. Blank cells are passed over.
function findGridTarget(table, button, key) {
  const cell = button.closest("td, th");
  const rows = [...table.rows];
  const inRow = [...cell.parentElement.querySelectorAll("button")];
  const inColumn = rows.map((row) => row.cells[cell.cellIndex]?.querySelector("button")).filter(Boolean);
  return {
    ArrowLeft: inRow[inRow.indexOf(button) - 1],
    ArrowRight: inRow[inRow.indexOf(button) + 1],
    ArrowUp: inColumn[inColumn.indexOf(button) - 1],
    ArrowDown: inColumn[inColumn.indexOf(button) + 1],
    Home: inRow[0],
    End: inRow.at(-1),
  }[key];
}

// Each button of the table must have a tabindex of -1, including those that are added later.
function makeGrid(table) {
  let tabStop = table.querySelector("tbody td button") ?? table.querySelector("button");
  tabStop?.setAttribute("tabindex", 0);
  table.setAttribute("role", "grid");

  table.addEventListener("focusin", (event) => {
    tabStop.tabIndex = -1;
    tabStop = event.target;
    tabStop.tabIndex = 0;
  });
  table.addEventListener("keydown", (event) => {
    // With Alt, an arrow key means Back or Forward.
    const isGridKey = /^(Arrow|Home|End)/.test(event.key) && !event.altKey && !event.metaKey;
    if (isGridKey) {
      event.preventDefault();
      findGridTarget(table, event.target, event.key)?.focus();
    }
  });
}
