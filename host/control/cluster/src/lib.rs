//! Where a job runs: on this machine, on Kubernetes or on Slurm. A master sees each as a [`Cluster`], and
//! the user's commands see it as a [`Launcher`] and then a [`Site`].

mod certificates;
mod engines;
mod kubernetes;
mod listening;
mod local;
mod site;
mod slurm;
mod stage;

use std::collections::BTreeMap;
use std::io;
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use async_trait::async_trait;
use sateen_model::{ContainerId, Exit, LaunchId, Node, Offer, Refusal, Signal};
use sateen_spec::Rotation;
use sateen_wire::CallError;
use serde::{Deserialize, Serialize};

pub use engines::{is_distant, lock_for_new_run, open_cluster, open_launcher, open_site, preview};
pub use kubernetes::agent::{POD_COMMAND, run_pod};
pub use local::masters::MasterSlot;
pub use local::{GIVES_WAY, Local, LogLine, Logs, SHIM_COMMAND, Stream, last_lines, run_shim};
pub use site::{Launcher, NewRun, ResumeCheck, Site, ToMaster, no_master_message};
pub use slurm::task::{TASK_COMMAND, run_task};
pub use stage::stage;

/// Where containers run.
///
/// The methods that do nothing by default are for containers that cannot see the master's files.
#[async_trait(?Send)]
pub trait Cluster {
    /// The cluster's nodes, given those that the job file names.
    fn nodes(&self, named: &[Node]) -> Vec<Offer>;

    /// Runs a container, and returns once none of its processes is left. It outlives the caller.
    ///
    /// A launch happens once, whoever asks and however often, and never after a later one. So this
    /// also adopts a container, whether it still runs or has ended.
    async fn run(
        &self,
        which: &LaunchId,
        node: &str,
        launch: &Launch,
        tell: &dyn Fn(Progress),
    ) -> Exit;

    /// Signals a launch. Does nothing if the launch has ended, or has already had this signal.
    fn signal(&self, which: &LaunchId, signal: Signal);

    /// What each running container uses now, the master's included.
    async fn usage(&self) -> BTreeMap<ContainerId, Usage>;

    /// Enforces memory limits, and calls `tell` when the nodes change, until the future is dropped.
    async fn monitor(&self, tell: &dyn Fn(Vec<Offer>));

    /// Whether it takes a launch on [`ANY_NODE`](sateen_model::ANY_NODE), and keeps that until some
    /// node has room.
    fn queues(&self) -> bool {
        false
    }

    /// Where others reach a launch that runs, unless that is on loopback.
    fn host_of(&self, _which: &LaunchId) -> Option<IpAddr> {
        None
    }

    /// Returns, with the reason, once the job must save and end before the cluster kills it.
    async fn expiring(&self) -> String {
        std::future::pending().await
    }

    /// The node that the master runs on, unless that is the user's machine.
    fn own_node(&self) -> Option<String> {
        None
    }

    /// Refuses a folder of checkpoints that would be lost with the master.
    fn check_durable(&self, _folder: &Path) -> Result<(), Refusal> {
        Ok(())
    }

    /// Backs a secret up, for a later master that has lost its files. `None` removes the secret.
    async fn back_up_secret(&self, _name: &str, _value: Option<&[u8]>) -> io::Result<()> {
        Ok(())
    }

    /// Returns once all containers, or those of one group, have the current secrets and plugins.
    async fn spread(&self, _group: Option<&str>) -> io::Result<()> {
        Ok(())
    }

    /// Makes the master's `folder` available to a container, with the given `files` in it.
    async fn lend(
        &self,
        _to: &LaunchId,
        _folder: &Path,
        _files: &[PathBuf],
    ) -> Result<(), CallError> {
        Ok(())
    }

    /// Ends a loan, and returns when `folder` has the files that the container has added.
    async fn take_back(&self, _from: &LaunchId, _folder: &Path) -> Result<(), CallError> {
        Ok(())
    }
}

/// What happens to a launch before its end. Each may be reported more than once.
#[derive(Clone, Debug, PartialEq)]
pub enum Progress {
    /// The container does not run yet, for this reason. From here on, a signal still ends it.
    Held(String),
    /// As [`Self::Held`], but the container only waits its turn, which may take any time.
    Queued(String),
    /// The container is on the node of this name, which the cluster may have chosen.
    Landed(String),
    /// The container runs, with this process id.
    Started(u32),
    /// Someone else has asked the container to end, and will kill it after a while.
    Evicted,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Launch {
    pub command: Vec<String>,
    pub folder: PathBuf,
    /// Variables to add to the launcher's own environment.
    pub env: BTreeMap<String, String>,
    /// Variables to remove from the launcher's own environment.
    pub unset: Vec<String>,
    /// A folder to put at the front of the `PATH`.
    pub bin: PathBuf,
    /// Whether processes that have left the container's process group outlive the container, as
    /// those that a master launched must.
    pub spare_daemons: bool,
    /// A master is restarted when it fails, or has not called [`Local::beat`] for this long.
    pub revive: Option<Duration>,
    /// The limit in bytes, for all of the container's processes together.
    pub memory_limit: Option<u64>,
    /// A folder that [`stage`] has filled, and where the container gets a fresh copy of it.
    pub files: Option<(PathBuf, PathBuf)>,
    pub logs: Rotation,
    /// A file of secret values to redact from the container's log.
    pub hidden: PathBuf,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Usage {
    pub memory_bytes: u64,
    pub cpu_seconds: f64,
}
