// Lorimer adds this script to a MiniWoB page, right after core.js. It starts the one episode that the
// address names, as in click-test.html?seed=7, and takes away its time limit.
(() => {
  const page = location.pathname.split('/').pop().replace('.html', '');
  const seed = Number(core.QueryString.seed);
  const ONE_DAY_MS = 24 * 60 * 60 * 1000;
  Math.seedrandom(seed);  // Some pages draw numbers as they load.

  const style = document.createElement('style');
  style.textContent = '#reward-display, #click-canvas { display: none; } html { scrollbar-width: none; }';
  document.head.append(style);

  // Some pages put typed text into their HTML, where a script could call core.endEpisode.
  function forbidNewScripts() {
    const policy = document.createElement('meta');
    policy.httpEquiv = 'Content-Security-Policy';
    policy.content = "script-src 'none'; frame-src 'none'; object-src 'none'";
    document.head.append(policy);
  }

  // A page calls this once it has loaded, and again when its episode ends.
  const showStartCover = core.startEpisode;
  core.startEpisode = () => {
    core.startEpisode = () => {};
    showStartCover();
    setTimeout(() => {
      core.EPISODE_MAX_TIME = ONE_DAY_MS;
      Math.seedrandom(seed);
      core.startEpisodeReal();
      forbidNewScripts();
    });
  };

  // The raw reward has no discount for time. Reaching another problem, perhaps an easier one, earns nothing.
  window.readReward = (expectedPage, expectedSeed) => {
    const isExpected = expectedPage === undefined || (page === expectedPage && seed === expectedSeed);
    if (!isExpected) return 0;
    return WOB_DONE_GLOBAL ? Math.min(Math.max(Number(WOB_RAW_REWARD_GLOBAL) || 0, 0), 1) : null;
  };
})();
