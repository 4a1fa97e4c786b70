"""Why a device fails or pauses: the kinds that it sends, and the words for each."""

from typing import Literal

from emberfl_shared.fields import Meanings

# Only the kind of an error leaves a device: its text could hold file names or samples.
ErrorKind = Literal[
    "bad_archive",
    "bad_data",
    "bad_description",
    "bad_local_tensors",
    "bad_params",
    "bad_signature",
    "budget_spent",
    "crashed",
    "damaged_spool",
    "demands_epsilon",
    "demands_key_holders",
    "demands_least_count",
    "demands_masks",
    "disk_full",
    "diverged",
    "gpu_unusable",
    "helper_key",
    "helper_signature",
    "helper_task",
    "hung",
    "illegal_instruction",
    "life_budget_spent",
    "lost_change",
    "missing_data",
    "missing_package",
    "model_mismatch",
    "needs_upgrade",
    "no_ledger",
    "no_samples",
    "nondeterministic",
    "old_version",
    "out_of_memory",
    "private_batch_norm",
    "private_loss",
    "private_task",
    "report_withheld",
    "reproducible_refused",
    "site_refuses",
    "site_unable",
    "spool_unusable",
    "task_error",
    "task_version",
    "too_few_samples",
    "transfer_refused",
    "unsupported",
    "wrong_task",
]
ERROR_MEANINGS: Meanings[ErrorKind] = Meanings(
    bad_archive="the code's archive is damaged, too large, or reaches outside its folder",
    bad_data="its data could not be read",
    bad_description=(
        "its task's describe_data must give one number, vector or label for each sample; "
        "emberfl-agent check-task says what is wrong"
    ),
    bad_local_tensors=(
        "the task's local_tensors has a pattern that matches no tensor, or matches all that is "
        "trained; emberfl-agent check-task names it"
    ),
    bad_params="the job's [params] are missing, unknown or wrong; the device's log says which",
    bad_signature="the code is not what a key that it trusts has signed",
    budget_spent="it has spent the job's privacy budget",
    crashed="its trainer crashed",
    damaged_spool="its spool keeps damaging files",
    demands_epsilon=(
        "its owner has set a privacy budget for its whole life, so a job needs an epsilon within "
        "that, under [privacy]"
    ),
    demands_key_holders="its owner has pinned a key holder that the job does not use",
    demands_least_count="its owner demands a higher least_count",
    demands_masks="its owner demands secure_aggregation = true, under [privacy]",
    disk_full="its disk is full",
    diverged="training gave NaN or infinite values; try a lower learning_rate",
    gpu_unusable="it is set to train on its GPU, where a test step fails",
    helper_key="the key that its owner has named is not the helper's",
    helper_signature=(
        "the key that the helper's owner has admitted did not sign this work; compare the keys, "
        "and give both agents the same release"
    ),
    helper_task="the helper's owner has not allowed this task; see emberfl-agent helper admit",
    hung="its trainer hung, and had to be ended",
    illegal_instruction="illegal instruction: its torch was built for a newer processor",
    life_budget_spent=(
        "too little is left of the privacy budget that its owner has set for its whole life"
    ),
    lost_change=(
        "the task changes a frozen tensor, or changes the model outside its steps, and that "
        "would be lost; emberfl-agent check-task names the tensor"
    ),
    missing_data="its data folder is missing",
    missing_package="a package that the task needs is not installed",
    model_mismatch="its task builds a different model from the job's",
    needs_upgrade="the job asks for something that its agent does not know; upgrade the agent",
    no_ledger=(
        "it cannot keep its privacy ledger: its home is read-only or in memory, or the ledger is "
        "damaged"
    ),
    no_samples="it has no samples",
    nondeterministic=(
        "it is set to train on its GPU, where an operation of the task does not repeat; "
        "submit a job that is not reproducible"
    ),
    old_version="it has had other code of that version, or a higher version",
    out_of_memory="its trainer ran out of memory",
    private_batch_norm=(
        "the model has BatchNorm, which mixes samples, so epsilon cannot protect them; use "
        "GroupNorm, or freeze it"
    ),
    private_loss=(
        "the task's loss is no mean of each sample's own loss, so epsilon cannot protect them; "
        "emberfl-agent check-task --job says more"
    ),
    private_task=(
        "epsilon cannot cover train_step, sample_weights, or state and buffers that are fitted to "
        "data; emberfl-agent check-task --job says which the task has"
    ),
    report_withheld=(
        "its report is withheld, as it would rest on too few samples to hide any; add data, "
        "or ask its owner to lower min_samples"
    ),
    reproducible_refused="its owner refuses reproducible jobs; submit one without that setting",
    site_refuses=(
        "the site has a job of its own under that name, or its operator has paused or cancelled "
        "the job there"
    ),
    site_unable="none of the site's devices can do the job; emberfl job show at the site says why",
    spool_unusable="it cannot read or write its spool; the card may have turned read-only",
    transfer_refused="a transfer was refused, perhaps as too large; see the device's log",
    task_error="the task raised an error; the traceback is in the device's log",
    task_version="it has another version of the task than the job's",
    unsupported=(
        "the task, or a setting of the job, needs something that the step loop does not do; "
        "emberfl-agent check-task --job says what to do instead"
    ),
    wrong_task="the code has another name or version than it was published under",
    too_few_samples=(
        "its update would rest on too few samples to hide any; raise steps or batch_size, "
        "add data, or ask its owner to lower min_samples"
    ),
)

PauseKind = Literal[
    "brown_outs",
    "clock_unset",
    "data_cap",
    "low_battery",
    "off_mains",
    "outside_hours",
    "power_unknown",
    "site_dark",
    "too_hot",
    "under_voltage",
]
PAUSE_MEANINGS: Meanings[PauseKind] = Meanings(
    brown_outs="it keeps losing power as training starts; check its supply, or lower threads",
    clock_unset="its owner has set hours, and its clock has not been set",
    data_cap="it has used up its daily data",
    low_battery="its battery is low",
    off_mains="it trains only on mains power",
    outside_hours="it is outside the hours that its owner has set",
    power_unknown="it trains only on mains power, and no sensor says whether it has that",
    site_dark="none of the site's devices is online",
    too_hot="it is too hot",
    under_voltage="its supply's voltage is too low",
)
