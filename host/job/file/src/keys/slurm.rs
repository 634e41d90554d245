//! Slurm's keys of the `[cluster]` table.

use std::collections::BTreeMap;

use sateen_spec::{Group, Needs, Slurm, SlurmRequest};

use super::cluster::{check_group, launched};
use crate::section::Section;

const MAX_GPUS: u32 = 1024;
/// The options of `sbatch` on which Sateen relies, or for which the job file has a key.
const RESERVED: [&str; 21] = [
    "account",
    "array",
    "chdir",
    "clusters",
    "comment",
    "cpus-per-task",
    "error",
    "export",
    "job-name",
    "mem",
    "no-requeue",
    "nodelist",
    "nodes",
    "ntasks",
    "output",
    "partition",
    "requeue",
    "test-only",
    "time",
    "wait",
    "wrap",
];

pub(super) fn read(table: &mut Section<'_>, groups: &[Group]) -> Slurm {
    let common = request(table, &SlurmRequest::default());
    let own = BTreeMap::from_iter(table.each("groups", |all, name| {
        check_group(all, name, groups);
        all.table(name, |table| SlurmRequest {
            gpus: table.whole("gpus", 0..=MAX_GPUS).unwrap_or(0),
            ..request(table, &common)
        })
    }));
    let of = |name: &str| (name.to_owned(), own.get(name).unwrap_or(&common).clone());
    Slurm {
        requests: launched(groups).map(of).collect(),
        save_before: table.duration("save_before"),
    }
}

/// What `table` asks for, over what is `common` to all groups.
fn request(table: &mut Section<'_>, common: &SlurmRequest) -> SlurmRequest {
    let options = table.texts("options", r#"["--qos=high"]"#).unwrap_or_default();
    for option in &options {
        match option.strip_prefix("--").and_then(|it| it.split('=').next()) {
            Some(name) if RESERVED.contains(&name) => {
                table.refuse("options", format!("cannot have `--{name}`, which Sateen sets itself"))
            }
            Some(name) if !name.is_empty() && !name.contains(' ') => {}
            _ => table.refuse(
                "options",
                format!("takes each as `--NAME` or `--NAME=VALUE`, which {option:?} is not"),
            ),
        }
    }
    SlurmRequest {
        partition: table.text("partition").or(common.partition.clone()),
        account: table.text("account").or(common.account.clone()),
        time: table.duration("time").or(common.time),
        gpus: 0,
        options: [common.options.clone(), options].concat(),
    }
}

/// Slurm gives every job at least one CPU, which placement must know.
pub(super) fn ask_for_a_cpu(needs: &mut Needs) {
    if needs.resources.millicpus == 0 {
        needs.resources.millicpus = 1000;
    }
}
