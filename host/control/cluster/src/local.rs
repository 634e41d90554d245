//! Containers as process groups on this machine.
//!
//! A shim owns each container, and keeps its output and exit status in files. It also holds the
//! reading end of a named pipe. Any process can stop the container through that pipe, or see from
//! it that the container has ended, so nobody acts on a process id that may have been reused.

mod files;
mod logs;
pub(crate) mod masters;
mod process;
mod revival;
mod shim;
pub(crate) mod site;
mod usage;

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::PathBuf;
use std::process::Stdio;
use std::time::Duration;

use async_trait::async_trait;
use sateen_job_folder::JobDir;
use sateen_machine::{at_path, own_binary};
use sateen_model::{ContainerId, LaunchId, Node};
use sateen_spec::{MASTER, var};
use tokio::io::{AsyncReadExt, AsyncWriteExt, Interest};
use tokio::net::unix::pipe::Sender;
use tokio::process::{Child, Command};
use tokio::sync::Notify;
use tokio::task::spawn_blocking;
use tokio::time::{Instant, sleep};

use crate::{Cluster, Exit, Launch, Offer, Progress, Signal, Usage};
use files::Files;
pub(crate) use logs::log_of;
pub use logs::{LogLine, Logs, Stream, last_lines};
use process::Process;
pub use revival::GIVES_WAY;
use shim::Order;
pub use shim::{SHIM_COMMAND, run_shim};
use usage::ProcessTree;

const NODE: &str = "local";
/// The least time between two checks of the containers' memory.
const MONITOR_PAUSE: Duration = Duration::from_millis(100);
/// With many processes a check is slow, so the pause after it is this many times its duration, up
/// to a second.
const MONITOR_REST: u32 = 20;
/// The interval for polling a process without a shim, since nothing reports its end.
const ORPHAN_POLL: Duration = Duration::from_millis(20);
/// A process that SIGKILL has not ended by then is stuck in the kernel, or is another user's.
const ORPHAN_LIMIT: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct Local {
    root: PathBuf,
    /// This binary, which runs the shims.
    sateen: PathBuf,
    /// The shims that this process launched, and so has to reap.
    shims: RefCell<BTreeMap<LaunchId, Child>>,
    /// The first process and the memory limit of each launch that has a limit.
    limits: RefCell<BTreeMap<LaunchId, (Process, u64)>>,
    limited: Notify,
}

impl Local {
    pub fn of(dir: &JobDir) -> io::Result<Self> {
        Ok(Self { root: dir.containers(), sateen: own_binary()?.into(), ..Self::default() })
    }

    fn files(&self, id: &ContainerId) -> Files {
        Files::of(&self.root, id)
    }

    fn order(&self, which: &LaunchId, order: Order) {
        if let Some(mut control) = self.files(&which.id).open_control(which.launch) {
            // The write fails only if the shim has just ended.
            let _ = control.write_all(&[order as u8]);
            if order != Order::Beat {
                self.wake_shim(&which.id);
            }
        }
    }

    /// Sends SIGCONT to a shim, which while paused would neither relay orders nor report an exit.
    pub fn wake_shim(&self, id: &ContainerId) {
        let state = self.files(id).state();
        if let Some(shim) = state.shim.filter(|_| state.boot == process::boot()) {
            shim.signal(rustix::process::Signal::CONT);
        }
    }

    /// Sends a master's heartbeat to its shim.
    pub fn beat(&self, which: &LaunchId) {
        self.order(which, Order::Beat);
    }

    /// The container's latest launch, whose number is 0 if there was none.
    pub fn latest(&self, id: &ContainerId) -> LaunchId {
        LaunchId { id: id.clone(), launch: self.files(id).state().launch }
    }

    /// The container's first process, if it runs.
    pub fn pid(&self, id: &ContainerId) -> Option<u32> {
        self.files(id).state().process().map(|first| first.pid)
    }

    /// Whether the container's shim or its first process lives, whoever launched it.
    pub fn is_alive(&self, id: &ContainerId) -> bool {
        let (files, state) = (self.files(id), self.files(id).state());
        files.open_control(state.launch).is_some() || state.process().is_some()
    }

    /// Returns once [`Self::is_alive`] is false. Unlike [`Self::wait`], it kills nothing.
    pub async fn wait_until_dead(&self, id: &ContainerId) {
        if let Some(control) = self.files(id).open_control(self.latest(id).launch) {
            closed(control).await;
        }
        while self.is_alive(id) {
            sleep(ORPHAN_POLL).await;
        }
    }

    /// Every container of a group that was ever launched.
    pub fn known_of(&self, group: &str) -> Vec<ContainerId> {
        files::list_group(&self.root, group)
    }

    /// The launches that still have a process, whoever made them.
    pub fn running(&self) -> Vec<LaunchId> {
        let runs =
            |id: &ContainerId| self.is_alive(id) || !self.files(id).state().orphans().is_empty();
        files::list(&self.root).into_iter().filter(runs).map(|id| self.latest(&id)).collect()
    }

    /// The container's exit. `None` until it has ended, and also if its shim was killed.
    pub fn exit(&self, id: &ContainerId) -> Option<Exit> {
        self.files(id).state().exit
    }

    /// A container's own folder, which has its log.
    pub(crate) fn folder(&self, id: &ContainerId) -> PathBuf {
        self.files(id).folder().to_owned()
    }

    /// The first half of [`Cluster::run`]: starts the container, and returns its process id.
    pub async fn launch(&self, which: &LaunchId, launch: &Launch) -> io::Result<u32> {
        let files = self.files(&which.id);
        let first = || Some(files.state()).filter(|it| it.launch == which.launch)?.process;
        if first().is_none() {
            self.start_shim(which, launch).await?;
        }
        let Some(first) = first() else {
            return Err(io::Error::other(match self.wait(which).await {
                Exit::NotStarted(reason) => reason,
                _ => "its shim died".into(),
            }));
        };
        if let Some(limit) = launch.memory_limit {
            self.limits.borrow_mut().insert(which.clone(), (first, limit));
            self.limited.notify_one();
        }
        Ok(first.pid)
    }

    /// The second half of [`Cluster::run`]: waits for the exit, and kills any orphaned processes.
    pub async fn wait(&self, which: &LaunchId) -> Exit {
        let files = self.files(&which.id);
        if let Some(control) = files.open_control(which.launch) {
            closed(control).await;
        }
        self.limits.borrow_mut().remove(which);
        let shim = self.shims.borrow_mut().remove(which);
        if let Some(mut shim) = shim {
            let _ = shim.wait().await;
        }
        let (state, since) = (files.state(), Instant::now());
        if state.launch != which.launch {
            return Exit::Lost;
        }
        // Kills in a loop, since the orphans can fork meanwhile.
        while let orphans @ [_, ..] = &state.orphans()[..]
            && since.elapsed() < ORPHAN_LIMIT
        {
            orphans.iter().for_each(|orphan| orphan.signal(rustix::process::Signal::KILL));
            sleep(ORPHAN_POLL).await;
        }
        state.exit.unwrap_or(Exit::Lost)
    }

    /// What one container uses now.
    pub(crate) async fn usage_of(&self, id: &ContainerId) -> Option<Usage> {
        let only = id.clone();
        self.measure(|| vec![only]).await.remove(id)
    }

    async fn measure(
        &self,
        ids: impl FnOnce() -> Vec<ContainerId> + Send + 'static,
    ) -> BTreeMap<ContainerId, Usage> {
        let root = self.root.clone();
        let measure = move || {
            let tree = ProcessTree::take();
            let measure = |id: ContainerId| {
                let first = Files::of(&root, &id).state().process()?;
                // The master's descendants are the other containers.
                let usage = if id.group == MASTER { tree.alone(first) } else { tree.usage(first) };
                Some((id, usage?))
            };
            ids().into_iter().filter_map(measure).collect()
        };
        spawn_blocking(measure).await.unwrap_or_default()
    }

    /// Returns once the launch has happened or failed, through this shim or an earlier one.
    async fn start_shim(&self, which: &LaunchId, launch: &Launch) -> io::Result<()> {
        let files = self.files(&which.id);
        fs::create_dir_all(files.folder()).map_err(at_path(files.folder()))?;
        let orders = serde_json::to_vec(&(which.launch, launch))?;
        let mut shim = Command::new(&self.sateen)
            .arg(SHIM_COMMAND)
            .arg(files.folder())
            .current_dir("/")
            .env_remove(var::LAUNCH)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::null())
            .spawn()
            .map_err(at_path(&self.sateen))?;
        // Errors are ignored, since the container's files show whether the shim has died.
        if let Some(mut input) = shim.stdin.take() {
            let _ = input.write_all(&orders).await;
        }
        if let Some(mut started) = shim.stdout.take() {
            // One byte when the container runs, or else the end of the pipe.
            let _ = started.read_u8().await;
        }
        self.shims.borrow_mut().insert(which.clone(), shim);
        Ok(())
    }
}

#[async_trait(?Send)]
impl Cluster for Local {
    /// Named nodes are shares of this machine. By default it is one node with unlimited CPUs.
    fn nodes(&self, named: &[Node]) -> Vec<Offer> {
        let memory = Some(sateen_machine::memory::physical_memory());
        let whole = Node { name: NODE.into(), rack: NODE.into(), memory, ..Node::default() };
        let nodes = if named.is_empty() { vec![whole] } else { named.to_vec() };
        nodes.into_iter().map(Offer::from).collect()
    }

    async fn run(
        &self,
        which: &LaunchId,
        _: &str,
        launch: &Launch,
        tell: &dyn Fn(Progress),
    ) -> Exit {
        match self.launch(which, launch).await {
            Ok(pid) => tell(Progress::Started(pid)),
            Err(error) => return Exit::NotStarted(error.to_string()),
        }
        self.wait(which).await
    }

    fn signal(&self, which: &LaunchId, signal: Signal) {
        self.order(which, if signal == Signal::Kill { Order::Kill } else { Order::Terminate });
    }

    async fn usage(&self) -> BTreeMap<ContainerId, Usage> {
        let root = self.root.clone();
        self.measure(move || files::list(&root)).await
    }

    async fn monitor(&self, _: &dyn Fn(Vec<Offer>)) {
        loop {
            let (limits, start) = (self.limits.borrow().clone(), Instant::now());
            if limits.is_empty() {
                self.limited.notified().await;
                continue;
            }
            let find = move || {
                let tree = ProcessTree::take();
                Vec::from_iter(
                    limits.into_iter().filter(|(_, (first, limit))| tree.exceeds(*first, *limit)),
                )
            };
            for (which, _) in spawn_blocking(find).await.unwrap_or_default() {
                self.order(&which, Order::KillForMemory);
            }
            sleep(MONITOR_PAUSE.max(start.elapsed() * MONITOR_REST).min(10 * MONITOR_PAUSE)).await;
        }
    }
}

/// Returns when a pipe has no reader left.
async fn closed(pipe: File) {
    if let Ok(pipe) = Sender::from_file(pipe) {
        let _ = pipe.ready(Interest::ERROR).await;
    }
}
