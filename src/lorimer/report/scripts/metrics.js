// This script reads and formats the metrics that metrics.py lists: a pass rate, a mean reward or a part.

function isPassRate(metric) {
  return metric.measure === "pass rate";
}

// Return an episode's value of a metric, or undefined if it lacks that part.
function readMetric(episode, metric) {
  if (metric.part !== null) {
    return Object.hasOwn(episode.parts, metric.part) ? episode.parts[metric.part] : undefined;
  }
  return isPassRate(metric) ? Number(episode.reward >= 1) : episode.reward;
}

// Format a value of a metric. A reward has two decimals, unless its whole range is very small or very large.
function formatMetric(value, metric) {
  if (isPassRate(metric)) {
    return formatPercent(value);
  }
  const span = metric.high - metric.low;
  const decimals = span >= 100 ? 0 : Math.max(Math.ceil(1 - Math.log10(span)), 2);
  return Number(value.toFixed(decimals)).toFixed(decimals); // The second step drops the sign of -0.00.
}

// Return the options of a menu of metrics.
function listMetricOptions(metrics) {
  return metrics.map((metric) => [metric.key, metric.title]);
}

// Return the metric that a field of the address names, or else the first.
function findMetric(metrics, addressKey) {
  return metrics.find((metric) => metric.key === readAddress(addressKey)) ?? metrics[0];
}
