"""This module holds the script that runs before each page, and that takes real time out of it.

The page's clock stands still until `__screen.advance` moves it. So a page does the same however long the
model thinks, a screenshot repeats byte for byte, and a verifier can replay an episode without waiting.
"""

PAGE_SCRIPT = """(() => {
  const sheet = new CSSStyleSheet();
  sheet.replaceSync('* { caret-color: transparent !important; scroll-behavior: auto !important; }');
  document.adoptedStyleSheets = [sheet];
  if (window !== top) return;  // Nothing would move the clock of a frame.

  const START = Date.UTC(2025, 0, 1, 12);
  const FRAME_MS = 16;
  const MIN_DELAY_MS = 4;
  const MAX_CALLS_PER_ADVANCE = 10000;
  const requestRealFrame = requestAnimationFrame.bind(window);
  const timers = new Map();
  let elapsed = 0;
  let lastId = 0;

  function addTimer(callback, delay, args, repeats) {
    const period = Math.max(Number(delay) || 0, MIN_DELAY_MS);
    const run = () => (typeof callback === 'function' ? callback.apply(window, args) : (0, eval)(callback));
    timers.set(++lastId, {run, period, repeats, due: elapsed + period});
    return lastId;
  }
  window.setTimeout = (callback, delay, ...args) => addTimer(callback, delay, args, false);
  window.setInterval = (callback, delay, ...args) => addTimer(callback, delay, args, true);
  window.requestAnimationFrame = (callback) => addTimer(() => callback(elapsed), FRAME_MS, [], false);
  window.clearTimeout = window.clearInterval = window.cancelAnimationFrame = (id) => void timers.delete(id);

  const now = () => START + elapsed;
  performance.now = () => elapsed;
  Date.now = now;
  window.Date = new Proxy(Date, {
    construct: (RealDate, args, target) => Reflect.construct(RealDate, args.length ? args : [now()], target),
    apply: (RealDate) => new RealDate(now()).toString(),
  });

  function findNextTimer(end) {
    let next = null;
    for (const [id, timer] of timers) {
      if (timer.due <= end && (!next || timer.due < next.timer.due)) next = {id, timer};
    }
    return next;
  }

  async function advance(milliseconds, frames) {
    // Scrolling takes effect only in a real frame.
    for (let frame = 0; frame < frames; frame++) await new Promise(requestRealFrame);

    const end = elapsed + milliseconds;
    for (let calls = 0; calls < MAX_CALLS_PER_ADVANCE; calls++) {
      const next = findNextTimer(end);
      if (!next) break;
      elapsed = Math.max(elapsed, next.timer.due);
      if (next.timer.repeats) next.timer.due += next.timer.period; else timers.delete(next.id);
      try { next.timer.run(); } catch (error) { reportError(error); }
      await null;  // Code that awaits this timer goes on, and may set the next one.
    }
    elapsed = end;

    for (const animation of document.getAnimations()) {
      try { animation.finish(); } catch { animation.cancel(); }  // An endless one cannot finish.
    }
  }
  Object.defineProperty(window, '__screen', {value: Object.freeze({advance})});
})()"""
