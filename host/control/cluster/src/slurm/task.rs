//! The process that Slurm starts for one launch. It says in the container's folder where it listens,
//! and runs the container once the master asks for that. The master's own task asks nobody.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::rc::Rc;
use std::time::Duration;
use std::{env, fs, io};

use sateen_credentials::Credentials;
use sateen_job_folder::{JobDir, read_versioned, write_versioned};
use sateen_model::{LaunchId, Refusal};
use sateen_spec::{MASTER, SERVERS, var};
use sateen_wire::{CallError, Listener, PodService, PodStub, StopSignals, serve_pod};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::sync::{SetOnce, watch};
use tokio::task::spawn_local;
use tokio::time::{sleep, timeout};

use crate::listening::{listen_on, own_address};
use crate::local::masters::{MasterSlot, master_launch};
use crate::{Cluster, Exit, Launch, Local, Signal, Usage};

/// The subcommand that must call [`run_task`]. Its arguments are the job's name and the launch.
pub const TASK_COMMAND: &str = "task";

/// How long a task stays after its container, for its callers to hear of the end.
const LINGER: Duration = Duration::from_millis(500);
/// How often a task that no master has called checks whether its job has ended.
const ORPHAN_POLL: Duration = Duration::from_secs(5);
/// These would tell Lightning, or `sateen.connect`, that the container is rank 0 of 1.
const RANK_VARIABLES: [&str; 4] = ["SLURM_NTASKS", "SLURM_NPROCS", "SLURM_PROCID", "SLURM_LOCALID"];

/// What a task leaves in its container's folder.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Record {
    pub(super) address: SocketAddr,
    pub(super) node: String,
    launch: u64,
    pub(super) end: Option<End>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct End {
    pub(super) exit: Exit,
    /// Whether Slurm had told the task to end. The container has then not finished its work.
    pub(super) was_cut_short: bool,
}

impl Record {
    fn file(local: &Local, which: &LaunchId) -> PathBuf {
        local.folder(&which.id).join("task.json")
    }

    fn latest(local: &Local, which: &LaunchId) -> Option<Self> {
        // Opening the folder makes an NFS client forget what it had cached of it.
        fs::read_dir(local.folder(&which.id)).ok()?;
        read_versioned(&Self::file(local, which)).ok()
    }

    /// `None` until the launch's task has started.
    pub(super) fn read(local: &Local, which: &LaunchId) -> Option<Self> {
        Self::latest(local, which).filter(|record| record.launch == which.launch)
    }
}

/// Each call is safe to repeat. [`TaskLink`] describes them.
#[derive(Serialize, Deserialize)]
enum Call {
    Launch(Box<Launch>),
    Signal(Signal),
    Usage,
    CutShort,
    Wait,
}

/// A connection to a task.
#[derive(Clone)]
pub(super) struct TaskLink(PodStub, LaunchId);

impl TaskLink {
    pub(super) async fn connect(
        which: &LaunchId,
        record: &Record,
        credentials: &Credentials,
    ) -> Result<Self, CallError> {
        Ok(Self(PodStub::connect(&record.address.to_string(), credentials).await?, which.clone()))
    }

    async fn ask<T: DeserializeOwned>(&self, call: Call) -> Result<T, CallError> {
        let answer = self.0.ask(&(&self.1, call), &[]).await?;
        serde_json::from_slice(&answer).map_err(|error| CallError::Lost(error.to_string()))
    }

    /// Starts the container. Returns its process id, unless it did not start.
    pub(super) async fn launch(&self, launch: &Launch) -> Result<Option<u32>, CallError> {
        self.ask(Call::Launch(launch.clone().into())).await
    }

    pub(super) async fn signal(&self, signal: Signal) -> Result<(), CallError> {
        self.ask(Call::Signal(signal)).await
    }

    pub(super) async fn usage(&self) -> Result<Option<Usage>, CallError> {
        self.ask(Call::Usage).await
    }

    /// Returns once Slurm has told the task to end.
    pub(super) async fn cut_short(&self) -> Result<(), CallError> {
        self.ask(Call::CutShort).await
    }

    pub(super) async fn wait(&self) -> Result<End, CallError> {
        self.ask(Call::Wait).await
    }
}

struct Task {
    which: LaunchId,
    local: Local,
    launch: SetOnce<Launch>,
    pid: SetOnce<Option<u32>>,
    cut_short: SetOnce<()>,
    /// Set once the master has told a server to stop.
    dismissed: SetOnce<()>,
    end: SetOnce<End>,
    /// Each caller has a receiver, and so is counted.
    callers: watch::Sender<()>,
}

struct Connection {
    task: Rc<Task>,
    _counted: watch::Receiver<()>,
}

impl PodService for Connection {
    type Call = (LaunchId, Call);

    async fn ask(&self, (which, call): Self::Call, _: &[u8]) -> Result<Vec<u8>, Refusal> {
        let task = &self.task;
        if which != task.which {
            return Err(Refusal::Fenced("another task has this port now".into()));
        }
        let answer = match call {
            Call::Launch(launch) => {
                let _ = task.launch.set(*launch);
                serde_json::to_vec(task.pid.wait().await)
            }
            Call::Signal(Signal::Terminate) if which.id.group == SERVERS => {
                let _ = task.dismissed.set(());
                task.local.signal(&which, Signal::Kill);
                serde_json::to_vec(&())
            }
            Call::Signal(signal) => {
                task.local.signal(&which, signal);
                serde_json::to_vec(&())
            }
            Call::Usage => serde_json::to_vec(&task.local.usage_of(&which.id).await),
            Call::CutShort => serde_json::to_vec(task.cut_short.wait().await),
            Call::Wait => serde_json::to_vec(task.end.wait().await),
        };
        answer.map_err(|error| Refusal::Failed(error.to_string()))
    }
}

/// Runs a task, and returns when its container has ended. A master's that `rescues` stops the job.
pub fn run_task(dir: &JobDir, which: LaunchId, rescues: bool) -> io::Result<()> {
    let (local, is_master) = (Local::of(dir)?, which.id.group == MASTER);
    // A master that died while submitting can leave two tasks for a launch. Slurm itself starts a
    // master's task again, after its node was lost.
    let is_taken = Record::latest(&local, &which).is_some_and(|it| it.launch >= which.launch);
    if dir.has_ended() || (is_taken && !is_master) {
        return Ok(());
    }
    let host = sateen_machine::host_name();
    let node = env::var("SLURMD_NODENAME").unwrap_or(host.clone());
    let addresses = [&node, &host].into_iter().filter_map(|name| own_address(name).ok());
    let own = addresses.min_by_key(|it| it.is_loopback());
    let own = own.ok_or_else(|| io::Error::other(format!("the node `{node}` has no address")))?;

    sateen_wire::block_on(async {
        let mut signals = StopSignals::catch()?;
        let listener = Listener::bind_at(dir.credentials()?, (own, 0).into())?;
        let (address, file) = ((own, listener.port()?).into(), Record::file(&local, &which));
        let mut record = Record { address, node: node.clone(), launch: which.launch, end: None };
        write_versioned(&file, &record)?;
        let (launch, pid, cut_short, dismissed, end, callers) = Default::default();
        let task = Rc::new(Task { which, local, launch, pid, cut_short, dismissed, end, callers });
        let shared = task.clone();
        spawn_local(serve_pod(listener, move || Connection {
            task: shared.clone(),
            _counted: shared.callers.subscribe(),
        }));

        let mut which = task.which.clone();
        if is_master {
            which.launch = task.local.latest(&which.id).launch + 1;
            let _ = task.launch.set(master_launch(
                dir,
                &dir.stored_job()?.job,
                MasterSlot { number: 0, rescues },
            ));
        }
        let run = async {
            let mut launch = task.launch.wait().await.clone();
            listen_on(own, &mut launch.env);
            launch.env.insert(var::NODE.into(), node);
            if which.id.group == SERVERS {
                // Slurm signals every process, and a server must stay to hand over or to be saved.
                launch.env.insert(var::STAYS.into(), "1".into());
            }
            launch.unset.extend(RANK_VARIABLES.map(Into::into));
            let started = task.local.launch(&which, &launch).await;
            let _ = task.pid.set(started.as_ref().ok().copied());
            match started {
                Ok(_) => match task.local.wait(&which).await {
                    Exit::Signal(_) if task.dismissed.initialized() => {
                        Exit::Status { code: 0, last_words: None }
                    }
                    exit => exit,
                },
                Err(error) => Exit::NotStarted(error.to_string()),
            }
        };
        let heed_slurm = async {
            loop {
                signals.next().await;
                let _ = task.cut_short.set(());
                if !task.launch.initialized() {
                    return;
                }
                task.local.signal(&which, Signal::Terminate);
            }
        };
        let orphaned = async {
            while task.launch.initialized() || !dir.has_ended() {
                sleep(ORPHAN_POLL).await;
            }
        };
        let exit = tokio::select! {
            biased;
            () = heed_slurm => Exit::Lost,
            exit = run => exit,
            () = orphaned => Exit::Lost,
            () = task.local.monitor(&|_| ()) => Exit::Lost,
        };
        let end = End { exit, was_cut_short: task.cut_short.initialized() };
        record.end = Some(end.clone());
        // The master can still hear of the end, if the disk is full.
        let written = write_versioned(&file, &record);
        let _ = (task.pid.set(None), task.end.set(end));
        let _ = timeout(LINGER, task.callers.closed()).await;
        written
    })?
}
