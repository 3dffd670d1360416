"""Defines the words that reports print, for `manifest explain` and the manual's glossary."""

_SUMMARY = {
    "setting": "A value that you set: on the command line, in a config file, or in a call of your own. A "
    "report's `settings` line counts them, and lists them by verdict.",
    "needs attention": "Said of a setting that is contradicted, self-comparing, inert, unobserved or "
    "unpaired, unless a policy acknowledges that.",
    "argument": "A word of the command that has no flag. `argument 3` is the third word after the program or "
    "script, and a policy names it so.",
    "also confirmed": "What was confirmed although you did not set it: the libraries' defaults, and what "
    "every run is checked for, such as `weights`.",
    "not checked": "Something that a reader could take for checked, and that was not, such as the weights.",
    "step times": "How long the optimizer steps took: a histogram between the shortest and the longest, "
    "their number (n), their median (p50) and their 99th percentile (p99).",
    "p50": "The median of the step times.",
    "p99": "The time that 99% of the steps stayed within.",
    "coverage": "In JSON and in a tracker: the counts of your settings by verdict.",
    "typed": "In JSON and in a tracker: the number of settings that you set.",
    "update kept": "The share of what the training changed that survived a merge, a cast or a quantisation.",
    "measured": "A figure from `run.measure` or `asrun.measure`, with the data that it was measured on.",
    "replayed": "What `manifest replay` found of one saved or served model.",
    "signed": "Every file is covered by a signature of the key that --public-key names.",
    "also saved in": "The other folders into which the same command saved the model.",
    "pass": "There is no error, and something was confirmed. The exit status is 0.",
    "fail": "There is at least one error. The exit status is 1.",
    "recorded": "The directory was judged from its record.",
    "reconstructed": "The directory has no record, so its settings were read from its own files.",
    "preflight": "The config was judged before any training.",
    "experiment": "A short training with one key changed, which `manifest ablate` runs.",
    "rehearsal": "A few steps of a training, in which `manifest rehearse` tests that the "
    "computation is sound.",
    "rehearsed": "What the tests of a rehearsal found.",
    "held": "Said of a test of a rehearsal that passed, and that fails when its property is "
    "broken on purpose.",
    "broken": "Said of a test of a rehearsal that found what no design could mean. It is an error.",
    "doubtful": "Said of a test of a rehearsal that found what a design might mean. It is a warning.",
    "not tested": "Said of a test of a rehearsal that does not apply to this training, or could not be made.",
    "replay": "Asking a saved or served model a few fixed chats, to compare it with the trained model.",
}
_VERDICTS = {
    "contradicted": "What was observed disagrees with the configured value.",
    "self-comparing": "The evidence is only a copy of the configured value, so it could not have disagreed.",
    "inert": "The check passes, and would also have passed the fault that it is there for.",
    "unobserved": "The setting has a check, but the evidence for it is missing or incomplete.",
    "unpaired": "The setting has no check that could confirm it, and no waiver.",
    "confirmed": "Independent evidence agrees with the configured value, and would not have after a fault.",
    "acts": "An experiment showed that the key changes the training, though not that it does so rightly.",
    "ran": "A setting that is there for speed or memory was seen to run. Only a rehearsal shows "
    "that it leaves "
    "the result alone. In JSON it is confirmed.",
    "not reached": "The run never came to the point at which the setting acts, as when no gradient was large "
    "enough to clip. In JSON it is unobserved, with `never_reached`.",
    "waived": "A stated reason says why the setting needs no check, as for a run's name.",
}
_FINDINGS = {
    "finding": "One thing that a report tells you. `manifest explain` describes the code in its brackets.",
    "error": "A finding that fails the run. As a report's last line, ERROR means that the run could not be "
    "judged, and the exit status is 2.",
    "warning": "A finding that is worth reading, and does not fail the run.",
    "note": "A finding that only informs. Also a later statement about a saved model, such as a correction, "
    "which is kept beside it.",
    "configured": "The value that was set, and where.",
    "observed": "What the run did, as the check saw it.",
    "source": "Where the observation was taken.",
    "next": "What to do about a finding.",
    "acknowledged": "A policy accepts the finding, with a reason. The verdict stays, and the run can pass.",
    "to fix": "The errors that are not about a setting of yours, such as those of an earlier step.",
    "to accept": "The lines that would acknowledge the errors above them.",
    "standing": "Said of a note that holds.",
    "retracted": "Said of a note that a later one took back.",
    "superseded": "Said of a note that a later one replaced.",
}
_CHAINS = {
    "chain": "The recorded commands, or steps, that led to a directory, such as preparing data, training and "
    "merging. An error in any of them fails it.",
    "training": "A step of a chain that took optimizer steps.",
    "merge": "A step of a chain that added an adapter to its base model.",
    "conversion to gguf": "A step of a chain that wrote or quantised a GGUF file.",
    "prepared data": "A step of a chain that wrote encoded examples.",
    "not recorded": "Said of a step of a chain that was not run under `manifest run`.",
    "not judged": "Said of a step or a run in which nothing could be checked.",
    "not repeated": "Checks that need the files of an earlier step, which are not in this directory. They "
    "passed when the next step read those files. --all names them.",
    "no effect": "In `manifest diff`: a setting changed, and what was observed of it did not.",
    "unexplained": "In `manifest diff`: something observed changed, and no setting that affects it did.",
    "context": "In `manifest diff`: the libraries' versions, the ranks and the state of the checkout.",
    "not stated": "In `manifest diff`: one of the runs does not have the setting.",
    "same": "In `manifest diff`: nothing was configured or observed differently.",
    "compared": "In `manifest diff`: the two runs, each with its own result.",
}
_RECORDS = {
    "field": "Anything that gets a verdict: a setting of yours, a library's default, or something that every "
    "run is checked for.",
    "verdict": "What the evidence says of one field. It is the worst that the field's checks give.",
    "check": "A rule that compares a configured value with evidence.",
    "pair": "A field together with a check that can confirm it.",
    "guard": "A check that can contradict a field, and cannot confirm it.",
    "waiver": "The reason why a field needs no check.",
    "evidence": "What was observed: in the saved files, by a probe, or by your own call of `asrun.observe`.",
    "probe": "A part of asrun that watches one thing while the training runs.",
    "policy": "Your team's checks, waivers, requirements and acknowledgements: `[tool.asrun]` in "
    "pyproject.toml, or the file that --policy names.",
    "launch": "One start of the training command, over all its ranks. A resumed run has several.",
    "record": "The folder `provenance/` in an output directory, which holds the manifest and the evidence.",
    "manifest": "The file that lists a run's launches, its fields with their checks, and its seal. Its "
    "digest is what `manifest verify --expect` takes.",
    "seal": "The size and SHA-256 of every file of the directory, taken when the command has ended.",
    "artifact": "The files that ship, without checkpoints, logs, the model card and the record. The artifact "
    "id is a digest over them.",
    "clean": "Said of a git checkout that had no edited or untracked file at the launch.",
    "dirty": "Said of a git checkout that had an edited or untracked file at the launch.",
    "running": "In `manifest status`: the launch has taken a step lately.",
    "stalled": "In `manifest status`: the launch has not ended, and has taken no step for a long time.",
    "dead": "In `manifest status`: the launch failed, or a process of it is gone.",
    "finished": "In `manifest status`: the launch ended with status 0.",
    "spool": "The folder `.asrun`, in which evidence waits until the command has ended.",
}
SECTIONS = {
    "Verdicts": _VERDICTS,
    "A report's summary": _SUMMARY,
    "Findings and notes": _FINDINGS,
    "Chains and comparisons": _CHAINS,
    "Records": _RECORDS,
}
OTHER_FORMS = {
    "need attention": "needs attention",
    "never reached": "not reached",
    "seen to act": "acts",
    "seen to run": "ran",
    "paired": "pair",
    "no pair": "unpaired",
    "sealed": "seal",
    "artifact id": "artifact",
    "manifest digest": "manifest",
}
"""Other forms in which reports, JSON and trackers spell a word."""
WORDS = {word: meaning for words in SECTIONS.values() for word, meaning in words.items()}
EVERY_RUN = {
    "code.commit": "The code that ran is that of a git commit.",
    "base_model": "The training began from the model that it names.",
    "chat_template": "The examples were rendered with the chat template that ships with the model.",
    "loss_mask": "The loss is on the tokens that it should be on.",
    "train_data": "The training was fed its data, with no stale cache and no ranks that repeat each other.",
    "eval_data": "The evaluation's examples were held out from the training.",
    "loss": "The loss was finite, and gave something to learn from.",
    "weights": "The weights were trained, and the saved files hold the trained ones.",
    "tokenizer": "The saved tokenizer gives the ids that the training used.",
    "adapter.NAME": "A setting of a PEFT adapter other than LoRA, under the name that its config gives it.",
    "model_config": "A merged or converted model has the config that it was trained with.",
    "vocabulary": "A merged or converted model has the vocabulary that it was trained with.",
    "tokenization": "A merged or converted model's tokenizer splits text as the training's did.",
    "eos_token": "A merged or converted model ends its answers at the tokens that it was trained with.",
    "resume.weights": "A resumed training went on from the weights of its checkpoint.",
    "resume.optimizer": "A resumed training kept the optimizer's state.",
    "resume.schedule": "A resumed training's learning rate went on from where it was.",
    "resume.data": "A resumed training went on from its place in the data.",
    "memory.device": "In a preflight, the run fits into the accelerator's memory.",
    "memory.host": "In a preflight, the run fits into the host's memory.",
    "merge.NAME": "In a preflight, the adapter was trained on the base that it is to be merged into.",
    "prompt_tokens": "In a replay, a chat becomes the same token ids as in training.",
    "stop_token": "In a replay, an answer ends at the token that ended one in training.",
    "outputs": "In a replay, the model differs from its base as the trained model does.",
}
"""The fields that are checked although nobody set them, each with what its confirmation means."""
