"""What a run shows its user: summary.json, report.html and the closing table."""
