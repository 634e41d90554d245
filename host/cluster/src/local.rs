//! Containers as process groups on this machine.
//!
//! A shim owns each container, and keeps its output and exit status in files. It also holds the
//! reading end of a named pipe. Any process can stop the container through that pipe, or see from
//! it that the container has ended, so nobody acts on a process id that may have been reused.

mod files;
mod logs;
mod process;
mod shim;
mod usage;

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use sateen_model::{ContainerId, Node};
use sateen_spec::{MASTER, at_path, write_versioned};
use tokio::io::{AsyncReadExt, Interest};
use tokio::net::unix::pipe::Sender;
use tokio::process::{Child, Command};
use tokio::sync::Notify;
use tokio::task::spawn_blocking;
use tokio::time::{Instant, sleep};

use crate::{Cluster, Exit, Launch, Signal, Usage};
use files::Files;
pub use logs::{LogLine, Logs, Stream};
use process::Process;
use shim::Order;
pub use shim::{SHIM_COMMAND, run_shim};
use usage::Census;

const NODE: &str = "local";
/// The least time between two looks at containers' memory.
const PATROL: Duration = Duration::from_millis(100);
/// With many processes a look is slow, and the pause after it is this many times as long, up to a
/// second.
const PATROL_REST: u32 = 20;

pub struct Local {
    root: PathBuf,
    sateen: PathBuf,
    /// Those that this process launched, and so has to reap.
    shims: RefCell<BTreeMap<ContainerId, Child>>,
    /// The first process and the memory limit of each of those that has one.
    limits: RefCell<BTreeMap<ContainerId, (Process, u64)>>,
    limited: Notify,
}

impl Local {
    /// Keeps its files under `root`. `sateen` is the binary that runs the shims.
    pub fn new(root: &Path, sateen: &Path) -> Self {
        let (shims, limits, limited) = Default::default();
        Self { root: root.to_owned(), sateen: sateen.to_owned(), shims, limits, limited }
    }

    fn files(&self, id: &ContainerId) -> Files {
        Files::of(&self.root, id)
    }

    fn order(&self, id: &ContainerId, order: Order) {
        if let Some(mut control) = self.files(id).open_control() {
            // It fails only if the shim has just ended.
            let _ = control.write_all(&[order as u8]);
        }
    }

    /// Whether the container's shim lives, whoever launched it.
    pub fn is_watched(&self, id: &ContainerId) -> bool {
        self.files(id).open_control().is_some()
    }

    /// Every container that was ever launched.
    pub fn known(&self) -> Vec<ContainerId> {
        files::list(&self.root)
    }

    /// The containers that still have a process, whoever launched them.
    pub fn running(&self) -> Vec<ContainerId> {
        let runs = |id: &ContainerId| self.is_watched(id) || self.files(id).process().is_some();
        self.known().into_iter().filter(runs).collect()
    }

    /// `None` until the container has ended, and if its shim was killed.
    pub fn exit(&self, id: &ContainerId) -> Option<Exit> {
        self.files(id).state().exit
    }

    pub fn logs(&self, wanted: impl Fn(&ContainerId) -> bool + 'static) -> Logs {
        Logs::new(&self.root, Box::new(wanted))
    }
}

impl Cluster for Local {
    /// Named nodes are shares of this machine. Without any, it is one that never lacks CPUs.
    fn nodes(&self, named: &[Node]) -> Vec<Node> {
        let memory = Some(machine_memory());
        let whole = Node { name: NODE.into(), rack: NODE.into(), memory, ..Node::default() };
        if named.is_empty() { vec![whole] } else { named.to_vec() }
    }

    async fn launch(&self, id: &ContainerId, launch: &Launch) -> io::Result<u32> {
        let files = self.files(id);
        fs::create_dir_all(files.folder()).map_err(at_path(files.folder()))?;
        files.forget_last_launch();
        write_versioned(&files.launch(), launch)?;
        let mut shim = Command::new(&self.sateen)
            .arg(SHIM_COMMAND)
            .arg(files.folder())
            .current_dir("/")
            .stdin(files.create_control()?)
            .stdout(Stdio::piped())
            .stderr(Stdio::null())
            .spawn()
            .map_err(at_path(&self.sateen))?;
        if let Some(mut started) = shim.stdout.take() {
            // One byte when the container runs, or the end of the pipe when it could not start.
            let _ = started.read_u8().await;
        }
        self.shims.borrow_mut().insert(id.clone(), shim);
        match files.state().process {
            Some(process) => {
                if let Some(limit) = launch.memory_limit {
                    self.limits.borrow_mut().insert(id.clone(), (process, limit));
                    self.limited.notify_one();
                }
                Ok(process.pid)
            }
            None => Err(io::Error::other(match self.wait(id).await {
                Exit::NotStarted(reason) => reason,
                _ => "its shim died".into(),
            })),
        }
    }

    async fn wait(&self, id: &ContainerId) -> Exit {
        let files = self.files(id);
        if let Some(control) = files.open_control() {
            closed(control).await;
        }
        self.limits.borrow_mut().remove(id);
        let shim = self.shims.borrow_mut().remove(id);
        if let Some(mut shim) = shim {
            let _ = shim.wait().await;
        }
        files.state().exit.unwrap_or_else(|| {
            if let Some(orphan) = files.process() {
                orphan.signal_group(Signal::Kill);
            }
            Exit::Lost
        })
    }

    fn signal(&self, id: &ContainerId, signal: Signal) {
        self.order(id, if signal == Signal::Kill { Order::Kill } else { Order::Terminate });
    }

    async fn usage(&self) -> BTreeMap<ContainerId, Usage> {
        let root = self.root.clone();
        let measure = move || {
            let census = Census::take();
            let measure = |id: ContainerId| {
                let first = Files::of(&root, &id).process()?;
                // The master's descendants are the other containers.
                let usage =
                    if id.group == MASTER { census.alone(first) } else { census.usage(first) };
                Some((id, usage?))
            };
            files::list(&root).into_iter().filter_map(measure).collect()
        };
        spawn_blocking(measure).await.unwrap_or_default()
    }

    async fn enforce_limits(&self) {
        loop {
            let (limits, start) = (self.limits.borrow().clone(), Instant::now());
            if limits.is_empty() {
                self.limited.notified().await;
                continue;
            }
            let find = move || {
                let census = Census::take();
                Vec::from_iter(
                    limits.into_iter().filter(|(_, (first, limit))| census.exceeds(*first, *limit)),
                )
            };
            for (id, looked_at) in spawn_blocking(find).await.unwrap_or_default() {
                // It may have been restarted meanwhile.
                if self.limits.borrow().get(&id) == Some(&looked_at) {
                    self.order(&id, Order::KillForMemory);
                }
            }
            sleep(PATROL.max(start.elapsed() * PATROL_REST).min(10 * PATROL)).await;
        }
    }
}

/// In bytes.
pub fn machine_memory() -> u64 {
    let machine = rustix::system::sysinfo();
    (machine.totalram as u64).saturating_mul(machine.mem_unit.into())
}

/// Returns when a pipe has no reader left.
async fn closed(pipe: File) {
    if let Ok(pipe) = Sender::from_file(pipe) {
        let _ = pipe.ready(Interest::ERROR).await;
    }
}
