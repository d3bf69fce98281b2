"""Mixed clients against two nodes whose processes keep being killed.

`nodes` starts the servers with the configs of `pool`. `work` and `stored` have the kinds of
request, and `traffic` sends and counts them. `faults` kills and reloads, and `report` judges a run.
"""
