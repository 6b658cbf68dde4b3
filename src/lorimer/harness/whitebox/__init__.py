"""White-box harnesses: Lorimer's own agent loop, varied along five factors."""
