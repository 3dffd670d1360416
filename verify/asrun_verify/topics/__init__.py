"""One folder for each topic of a training, with its facts, its checks and their reasons to abstain."""
