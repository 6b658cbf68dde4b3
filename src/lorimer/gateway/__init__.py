"""The one path for model calls: it tokenises, samples and records."""
