"""This benchmark times the curriculum's planner against SCIP."""
