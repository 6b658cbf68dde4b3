"""The curriculum decides, once a round, which tasks to make harder, easier or different.

A task that the policy always passes, or never passes, gives no gradient. The curriculum therefore plans
rewrites that should bring each task's pass rate towards one half, as in Envs-FORGE (arXiv 2608.14312).
This package only plans; `lorimer.synthesis` carries the plan out.

Start with `plan.py` (the inputs and the result) and `methods.py` (`make_plan`). `actions.py` has the paper's
scores, `posterior.py` and `effects.py` have Lorimer's Bayesian versions of them, and `milp.py` states the
optimisation problem that `solver.py` solves.
"""
