//! How the user's commands start a job and reach it, wherever it runs.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::symlink;
use std::path::Path;
use std::time::Duration;

use async_trait::async_trait;
use futures::future::LocalBoxFuture;
use sateen_credentials::Token;
use sateen_job_file::JobFile;
use sateen_job_folder::JobDir;
use sateen_machine::{at_path, own_binary};
use sateen_model::{Command, ContainerId, Error, Node, Refusal};
use sateen_spec::StoredJob;
use sateen_status::Status;
use sateen_wire::{CallError, MasterStub};
use tokio::time::{sleep, timeout};

pub(crate) type Result<T = ()> = std::result::Result<T, Error>;
/// Sends a command to the leading master, and returns its answer.
pub type ToMaster<'a> = dyn Fn(Command) -> LocalBoxFuture<'a, Result<String>> + 'a;
/// Checks a job against a checkpoint folder. Returns the job to resume, and notes for the user.
pub type ResumeCheck<'a> = dyn Fn(&Path) -> Result<(StoredJob, Vec<String>)> + 'a;

/// A running or finished job, as the user's commands see it.
#[async_trait(?Send)]
pub trait Site {
    /// Whether the job has a master, or will have one again.
    async fn goes_on(&self) -> Result<bool>;

    /// Returns when no master is left.
    async fn ended(&self) -> Result;

    /// Connects to the leading master, and keeps waiting while one may still appear.
    async fn connect(&self) -> std::result::Result<MasterStub, CallError>;

    /// The master's live status, or else the last recorded status, brought up to date.
    async fn status(&self) -> Result<Status>;

    /// Copies the events, the history and the `wanted` logs to the job's folder on this machine.
    /// Returns whether more may come.
    async fn refresh(&self, _wanted: &dyn for<'a> Fn(&'a ContainerId) -> bool) -> Result<bool> {
        self.goes_on().await
    }

    /// Passes a command to the master, and transfers the files that it names.
    async fn command<'a>(&self, command: Command, to_master: &ToMaster<'a>) -> Result<String>;

    /// If all masters have died, starts one and has it `stop` the job in order, so that the model
    /// is saved. Fails if servers are left running with the unsaved model.
    async fn rescue(&self, _stop: LocalBoxFuture<'_, Result>) -> Result {
        Ok(())
    }

    /// Kills the masters, when they do not obey a request to stop by force.
    async fn kill_masters(&self) {}

    /// Copies what an ended job has left in its cluster, and removes the job from there.
    async fn collect(&self, _warn: &dyn Fn(String)) -> Result {
        Ok(())
    }

    /// Ends and removes whatever the masters left behind. With `force`, there is no grace period.
    async fn clear(&self, force: bool, warn: &dyn Fn(String)) -> Result;
}

/// A run that is about to start.
pub struct NewRun<'a> {
    pub file: &'a JobFile,
    pub stored: &'a StoredJob,
    pub dir: &'a JobDir,
    /// A folder with the groups' files, which the launcher takes.
    pub incoming: &'a Path,
    /// The token that all of the job's processes share, and the master's own token.
    pub tokens: &'a [Token; 2],
    pub secrets: &'a [(String, Vec<u8>)],
    /// A checkpoint that only the cluster has, and the check to run once it can be read.
    pub distant_resume: Option<(&'a Path, &'a ResumeCheck<'a>)>,
    pub warn: &'a dyn Fn(String),
}

impl NewRun<'_> {
    /// Puts the binary, the groups' files and the secrets into a folder that the containers use too.
    pub(crate) fn furnish_shared_folder(&self) -> io::Result<()> {
        let Self { dir, incoming, secrets, .. } = self;
        symlink(own_binary()?, dir.bin().join("sateen")).map_err(at_path(&dir.bin()))?;
        fs::rename(incoming, dir.staging()).map_err(at_path(incoming))?;
        dir.secrets().create()?;
        secrets.iter().try_for_each(|(name, value)| dir.secrets().set(name, value))
    }
}

/// Starts a run that has passed its cluster's checks.
#[async_trait(?Send)]
pub trait Launcher {
    /// Adds the engine's own files to the run's new folder, and returns the nodes known so far.
    fn furnish(&self, run: &NewRun<'_>) -> io::Result<Vec<Node>>;

    /// Returns once the master answers. Drops the job's `lock` as soon as others can reach the job.
    async fn start(self: Box<Self>, run: &NewRun<'_>, lock: File) -> Result<Box<dyn Site>>;
}

/// The leading master's status, or `None` if none gives it in time.
pub(crate) async fn ask_for_status(site: &dyn Site) -> Result<Option<Status>> {
    /// A status waits on nothing but a server's step and the store.
    const LIMIT: Duration = Duration::from_secs(5);
    let ask = async {
        loop {
            match site.connect().await?.status().await {
                Err(CallError::Lost(_)) => sleep(Duration::from_millis(10)).await,
                outcome => return outcome,
            }
        }
    };
    match timeout(LIMIT, ask).await {
        Ok(Ok(json)) => serde_json::from_str(&json).map_err(Error::failed),
        Ok(Err(CallError::Refused(why @ Refusal::Invalid(_)))) => Err(why.into()),
        _ => Ok(None),
    }
}

/// The message for a job that is still going, but has no master that answers.
pub fn no_master_message(dir: &JobDir) -> String {
    match dir.stored_job().ok().and_then(|stored| stored.job.coordination.zookeeper) {
        Some(ensemble) => {
            format!("no master has been elected in ZooKeeper at {}", ensemble.servers)
        }
        None => "no master has taken over".into(),
    }
}
