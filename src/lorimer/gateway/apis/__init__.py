"""The three APIs that harnesses speak, each translated to and from one conversation type."""
