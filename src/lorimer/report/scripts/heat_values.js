// This script works out what each cell of the heat map shows, from the rows that heat_map.py builds.

// A figure from fewer episodes than this is shown with its count.
const FEW_EPISODES = 10;

// Return the sum and the count of one metric over some cells, by checkpoint and then by harness.
// The harness `null` stands for all of them.
function sumCells(cells, metricIndex) {
  const totals = new Map();
  for (const [checkpoint, harness, ...sumsAndCounts] of cells) {
    const [sum, count] = sumsAndCounts[metricIndex];
    for (const key of [`${checkpoint} ${harness}`, `${checkpoint} null`]) {
      const total = totals.get(key) ?? { sum: 0, count: 0 };
      totals.set(key, { sum: total.sum + sum, count: total.count + count });
    }
  }
  return (checkpoint, harness) => totals.get(`${checkpoint} ${harness}`) ?? { sum: 0, count: 0 };
}

function describeTotal({ sum, count }, metric) {
  if (isPassRate(metric)) {
    return `${sum} of ${count} passed`;
  }
  return `${metric.title} ${formatMetric(sum / count, metric)} in ${formatCount(count, "episode")}`;
}

// Return what a cell shows for one checkpoint. `strength` runs from -1 to 1, and sets its colour.
function computeLevel(total, metric) {
  const { sum, count } = total;
  const value = sum / count;
  const showsFraction = isPassRate(metric) && count < FEW_EPISODES;
  return {
    value,
    count,
    figure: showsFraction ? `${sum}/${count}` : formatMetric(value, metric),
    needsCount: !showsFraction && count < FEW_EPISODES,
    description: describeTotal(total, metric),
    strength: (2 * (value - metric.low)) / (metric.high - metric.low) - 1,
  };
}

// Return what a cell shows for the change between two checkpoints.
function computeChange(before, after, metric) {
  const value = after.sum / after.count - before.sum / before.count;
  const count = Math.min(before.count, after.count);
  const size = isPassRate(metric) ? Math.round(value * 100) : formatMetric(value, metric);
  return {
    value,
    count,
    figure: `${value > 0 ? "+" : ""}${size}`,
    needsCount: count < FEW_EPISODES,
    description: `${describeTotal(before, metric)}, then ${describeTotal(after, metric)}`,
    strength: value / (metric.high - metric.low),
  };
}

// Return what a row shows in each column, or null where nothing was run.
// A column that has a checkpoint `since` shows the change from that one.
function computeRowValues(cells, columns, metric, metricIndex) {
  const getTotal = sumCells(cells, metricIndex);
  return columns.map(({ checkpoint, harness, since }) => {
    const total = getTotal(checkpoint, harness);
    if (since === undefined) {
      return total.count ? computeLevel(total, metric) : null;
    }
    const before = getTotal(since, harness);
    return total.count && before.count ? computeChange(before, total, metric) : null;
  });
}

// Return the colour for a strength from -1 (orange: low or falling) to 1 (blue: high or rising).
// It is paler for few episodes, which say less.
function getHeatColour(strength, count) {
  const hue = strength < 0 ? "#e8862a" : "#4a8af0";
  const share = (Math.abs(strength) * count) / (count + 1);
  return `color-mix(in srgb, ${hue} ${Math.round(share * 85)}%, #d5d9de)`;
}
