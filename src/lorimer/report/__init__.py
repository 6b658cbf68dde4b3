"""report.html: one module works out each section, and one template draws it."""
