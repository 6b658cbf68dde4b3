"""What every package uses: records, errors, seeds, progress and small helpers."""
