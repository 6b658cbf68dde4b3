"""The white-box harness: one agent loop varied along five factors."""
