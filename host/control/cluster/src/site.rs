//! How the user's commands start a job and reach it, wherever it runs.

use std::fs::File;
use std::io;
use std::path::Path;

use async_trait::async_trait;
use futures::future::LocalBoxFuture;
use sateen_credentials::Token;
use sateen_job_file::JobFile;
use sateen_job_folder::JobDir;
use sateen_model::{Command, ContainerId, Error, Node};
use sateen_spec::StoredJob;
use sateen_status::Status;
use sateen_wire::{CallError, MasterStub};

pub(crate) type Result<T = ()> = std::result::Result<T, Error>;
/// Has the master that leads carry out a command, and gives its answer.
pub type ToMaster<'a> = dyn Fn(Command) -> LocalBoxFuture<'a, Result<String>> + 'a;
/// Checks a job against a folder of checkpoints. It gives the run that resumes, and notes for the user.
pub type ResumeCheck<'a> = dyn Fn(&Path) -> Result<(StoredJob, Vec<String>)> + 'a;

/// A job, running or finished, from outside.
#[async_trait(?Send)]
pub trait Site {
    /// Whether the job has a master, or will have one again.
    async fn goes_on(&self) -> Result<bool>;

    /// Returns when no master is left.
    async fn ended(&self) -> Result;

    /// Connects to the master that leads, and waits while there is hope of one.
    async fn connect(&self) -> std::result::Result<MasterStub, CallError>;

    /// The master's answer, or else the last status that was recorded, brought up to date.
    async fn status(&self) -> Result<Status>;

    /// Brings the events, the history and the logs that are `wanted` to the user's folder of the job.
    /// Returns whether more may come.
    async fn refresh(&self, _wanted: &dyn for<'a> Fn(&'a ContainerId) -> bool) -> Result<bool> {
        self.goes_on().await
    }

    /// Passes a command on, and carries the files that it names.
    async fn command<'a>(&self, command: Command, to_master: &ToMaster<'a>) -> Result<String>;

    /// Where all masters have died, starts one and has it `stop` the job in order, so that the model is
    /// saved. It fails if servers are left with the model.
    async fn rescue(&self, _stop: LocalBoxFuture<'_, Result>) -> Result {
        Ok(())
    }

    /// For masters that do not stop by force when they are asked to.
    async fn kill_masters(&self) {}

    /// Takes what a job that has ended has left in its cluster.
    async fn collect(&self, _warn: &dyn Fn(String)) -> Result {
        Ok(())
    }

    /// Ends and removes whatever no master did. With `force`, nothing gets time to stop.
    async fn clear(&self, force: bool, warn: &dyn Fn(String)) -> Result;
}

/// A run that is about to start.
pub struct NewRun<'a> {
    pub file: &'a JobFile,
    pub stored: &'a StoredJob,
    pub dir: &'a JobDir,
    /// A folder with the groups' files, which the launcher takes.
    pub incoming: &'a Path,
    /// That of all processes, and the master's.
    pub tokens: &'a [Token; 2],
    pub secrets: &'a [(String, Vec<u8>)],
    /// A checkpoint that only the cluster has, and so could not be checked yet.
    pub distant_resume: Option<(&'a Path, &'a ResumeCheck<'a>)>,
    pub warn: &'a dyn Fn(String),
}

/// Starts a run that its cluster is known to take.
#[async_trait(?Send)]
pub trait Launcher {
    /// Adds to the run's new folder, and returns the nodes that are known so far.
    fn furnish(&self, run: &NewRun<'_>) -> io::Result<Vec<Node>>;

    /// Returns once the master answers. The job's `lock` is dropped as soon as others can reach the job.
    async fn start(self: Box<Self>, run: &NewRun<'_>, lock: File) -> Result<Box<dyn Site>>;
}

/// What to say of a job that goes on, where no master answers.
pub fn absence(dir: &JobDir) -> String {
    match dir.stored_job().ok().and_then(|stored| stored.job.coordination.zookeeper) {
        Some(ensemble) => {
            format!("no master has been elected in ZooKeeper at {}", ensemble.servers)
        }
        None => "no master has taken over".into(),
    }
}
