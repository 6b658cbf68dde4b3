// This script describes a MiniWoB page that has just started, and holds the oracles. It never enters a task.
(() => {
  const page = location.pathname.split('/').pop().replace('.html', '');
  const utterance = core.getUtterance();
  const instruction = typeof utterance === 'string' ? utterance : utterance.utterance;
  const quoted = [...instruction.matchAll(/"([^"]*)"/g)].map((match) => match[1]);

  const find = (selector) => document.querySelector(selector);
  const findAll = (selector) => [...document.querySelectorAll(selector)];
  const findByText = (selector, text) => findAll(selector).find((element) => element.textContent === text);

  function listPixels(box, spacing) {
    const pixels = [];
    for (let x = Math.ceil(box.left / spacing) * spacing; x < box.right; x += spacing) {
      for (let y = Math.ceil(box.top / spacing) * spacing; y < box.bottom; y += spacing) pixels.push({x, y});
    }
    return pixels;
  }

  // Return a click on a visible pixel near an element's middle. Its coordinates are as round as they can be,
  // because a model that imitates it cannot see the last digits of an exact middle.
  function click(element) {
    const box = element.getClientRects()[0];
    const measureDistance = ({x, y}) => Math.hypot(x - box.left - box.width / 2, y - box.top - box.height / 2);
    const isOnElement = ({x, y}) => element.contains(document.elementFromPoint(x, y));
    for (const spacing of [20, 10, 5, 1]) {
      const pixels = listPixels(box, spacing).sort((one, other) => measureDistance(one) - measureDistance(other));
      const pixel = pixels.find(isOnElement);
      if (pixel) return {tool: 'click', ...pixel};
    }
    return null;
  }

  function* fillIn(textsBySelector) {
    for (const [selector, text] of Object.entries(textsBySelector)) {
      yield click(find(selector));
      yield {tool: 'type', text};
    }
    yield click(find('#subbtn'));
  }

  function* selectAndSubmit() {
    const wanted = instruction.match(/^Select (.*) and click Submit/)[1].split(', ');
    for (const label of findAll('#area label')) {
      if (wanted.includes(label.textContent.trim())) yield click(label.querySelector('input'));
    }
    yield click(find('#subbtn'));
  }

  // This looks through the tabs in order, as someone would who cannot see into them.
  function* findLinkInTabs() {
    for (const number of [1, 2, 3]) {
      if (number > 1) yield click(find(`a[href="#tabs-${number}"]`));
      const link = findByText(`#tabs-${number} .alink`, quoted[0]);
      if (link) yield click(link);
    }
  }

  const findCloseButton = () => find('.ui-dialog-titlebar button');
  const findDialogButton = (label) => (label === 'x' ? findCloseButton() : findByText('button', label));
  const readNumber = () => instruction.match(/\d/)[0];
  const oracles = {
    'click-test': () => [click(find('#subbtn'))],
    'click-test-2': () => [click(find('#subbtn'))],
    'click-button': () => [click(findByText('#area button', quoted[0]))],
    'click-link': () => [click(findByText('.alink', quoted[0]))],
    'click-dialog': () => [click(findCloseButton())],
    'click-dialog-2': () => [click(findDialogButton(quoted[0]))],
    'click-tab': () => [click(find(`a[href="#tabs-${readNumber()}"]`))],
    'click-tab-2': findLinkInTabs,
    'focus-text': () => [click(find('#tt'))],
    'focus-text-2': () => [click(find(`#tt${readNumber()}`))],
    'enter-text': () => fillIn({'#tt': quoted[0]}),
    'enter-password': () => fillIn({'#password': quoted[0], '#verify': quoted[0]}),
    'login-user': () => fillIn({'#username': quoted[0], '#password': quoted[1]}),
    'click-option': selectAndSubmit,
    'click-checkboxes': selectAndSubmit,
    'click-checkboxes-large': selectAndSubmit,
  };

  async function computeFingerprint() {
    const values = findAll('input, textarea').map((field) => field.value);
    const drawings = findAll('#wrap canvas').map((canvas) => canvas.toDataURL());
    const state = JSON.stringify([page, document.body.outerHTML, values, drawings]);
    const digest = await crypto.subtle.digest('SHA-256', new TextEncoder().encode(state));
    return [...new Uint8Array(digest, 0, 10)].map((byte) => byte.toString(16).padStart(2, '0')).join('');
  }

  let actions = null;
  window.describePage = async () => ({instruction, fingerprint: await computeFingerprint()});
  window.nextAction = () => {
    actions ??= (oracles[page]?.() ?? [])[Symbol.iterator]();
    return actions.next().value ?? null;
  };
})();
