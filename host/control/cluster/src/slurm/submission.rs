//! What one run asks of Slurm: the names of its tasks, and their arguments.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::{env, fs, io};

use sateen_job_folder::{JobDir, read_versioned, write_versioned};
use sateen_machine::at_path;
use sateen_model::{ContainerId, LaunchId, Resources};
use sateen_spec::{Job, MASTER, SlurmRequest};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

/// `sbatch` wants a script. This one reads none of its arguments as code.
const SCRIPT: &str = "#!/bin/sh\nexec \"$@\"\n";

/// One run on Slurm. Its file stays in the job's folder until nothing of the run is in the queue.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Submission {
    job: String,
    /// A random id in the name of each task, so that none of another run is taken for this run's.
    run: String,
    /// The Slurm job whose nodes the run uses, if it was started inside one.
    pub(super) allocation: Option<String>,
}

impl Submission {
    pub(super) fn new(job: &Job) -> Self {
        let run = String::from_iter((0..6).map(|_| fastrand::digit(36)));
        Self { job: job.name.clone(), run, allocation: env::var("SLURM_JOB_ID").ok() }
    }

    pub(super) fn file(dir: &JobDir) -> PathBuf {
        dir.run().join("slurm.json")
    }

    pub(super) fn script(dir: &JobDir) -> PathBuf {
        dir.run().join("slurm-task.sh")
    }

    pub(crate) fn exists(dir: &JobDir) -> bool {
        Self::file(dir).exists()
    }

    pub(super) fn read(dir: &JobDir) -> io::Result<Self> {
        read_versioned(&Self::file(dir))
    }

    pub(super) fn write(&self, dir: &JobDir) -> io::Result<()> {
        fs::write(Self::script(dir), SCRIPT).map_err(at_path(&Self::script(dir)))?;
        write_versioned(&Self::file(dir), self)
    }

    /// A task's name in the queue. No name of a job or a group has a colon.
    pub(super) fn name(&self, LaunchId { id, launch }: &LaunchId) -> String {
        format!("{}:{}:{}:{launch}:{}", self.job, id.group, id.instance, self.run)
    }

    /// The launch of this run that has the name.
    pub(super) fn launch_named(&self, name: &str) -> Option<LaunchId> {
        let [job, group, instance, launch, run] = Vec::from_iter(name.split(':'))[..] else {
            return None;
        };
        let id = ContainerId::new(group, instance.parse().ok()?);
        (job == self.job && run == self.run)
            .then_some(LaunchId { id, launch: launch.parse().ok()? })
    }

    /// The options with which `sbatch`, or within an allocation `srun`, runs a task of `group`.
    pub(super) fn options(&self, job: &Job, group: &str) -> Vec<String> {
        let asks = job.all_groups().find(|it| it.name == group).map(|it| it.needs.resources);
        let Resources { millicpus, memory } = asks.unwrap_or_default();
        let request = job.slurm.as_ref().and_then(|it| it.requests.get(group)).cloned();
        let SlurmRequest { partition, account, time, gpus, options } = request.unwrap_or_default();
        let own = [
            Some(format!("--cpus-per-task={}", millicpus.div_ceil(1000).max(1))),
            (memory > 0).then(|| format!("--mem={}M", memory.div_ceil(1 << 20))),
            (gpus > 0).then(|| format!("--gres=gpu:{gpus}")),
        ];
        let (own, texts) = (own.into_iter().flatten(), |all: &[&str]| {
            Vec::from_iter(all.iter().map(|&it| it.to_owned()))
        });
        let mut all = Vec::new();
        match &self.allocation {
            // A step has its node's whole share, which Sateen divides itself. Only Slurm can give
            // it GPUs of its own.
            Some(id) => {
                all.push(format!("--jobid={id}"));
                match gpus {
                    0 => all.extend(texts(&["--overlap", "--whole", "--mem=0", "--cpu-bind=none"])),
                    _ => all.extend(own.chain(["--exact".into()])),
                }
            }
            // The user's options come first, since the last of two wins.
            None => {
                all.extend(options.into_iter().chain(own));
                all.extend(partition.map(|it| format!("--partition={it}")));
                all.extend(account.map(|it| format!("--account={it}")));
                all.extend(time.map(|it| format!("--time={}", it.as_millis().div_ceil(60_000))));
                // Slurm replaces a master that has lost its node, and the master all others.
                all.push(if group == MASTER { "--requeue" } else { "--no-requeue" }.into());
            }
        }
        [all, texts(&["--nodes=1", "--ntasks=1", "--export=ALL"])].concat()
    }
}

/// An option whose value is a path, in which Slurm would take `%` for the start of a pattern.
pub(super) fn output_option(path: &Path) -> OsString {
    format!("--output={}", path.to_string_lossy().replace('%', "%%")).into()
}

/// The options of each group's tasks. This needs no cluster.
pub(crate) fn preview(job: &Job) -> Value {
    let (submission, groups) =
        (Submission::new(job), job.slurm.iter().flat_map(|it| it.requests.keys()));
    groups.map(|group| (group.clone(), json!(submission.options(job, group)))).collect()
}
