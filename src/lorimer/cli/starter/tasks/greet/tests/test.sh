#!/bin/bash
# It must give 1 after the solution, and 0 if nothing is done.
if grep -qx hello /app/greeting.txt; then echo 1; else echo 0; fi > /logs/verifier/reward.txt
