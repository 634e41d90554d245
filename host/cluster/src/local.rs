//! Containers as process groups on this machine.
//!
//! A shim owns each container, and keeps its output and exit status in files. It also holds the
//! reading end of a named pipe. Any process can stop the container through that pipe, or see from
//! it that the container has ended, so nobody acts on a process id that may have been reused.

mod files;
mod logs;
mod process;
mod shim;

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::Stdio;

use sateen_spec::{at_path, write_versioned};
use tokio::io::{AsyncReadExt, Interest};
use tokio::net::unix::pipe::Sender;
use tokio::process::{Child, Command};

use crate::{Cluster, ContainerId, Exit, Launch, Placed, Signal};
use files::Files;
pub use logs::{LogLine, Logs, Stream};
pub use shim::{SHIM_COMMAND, run_shim};

const NODE: &str = "local";

pub struct Local {
    root: PathBuf,
    sateen: PathBuf,
    /// Those that this process launched, and so has to reap.
    shims: RefCell<BTreeMap<ContainerId, Child>>,
}

impl Local {
    /// Keeps its files under `root`. `sateen` is the binary that runs the shims.
    pub fn new(root: &Path, sateen: &Path) -> Self {
        Self { root: root.to_owned(), sateen: sateen.to_owned(), shims: RefCell::default() }
    }

    fn files(&self, id: &ContainerId) -> Files {
        Files::of(&self.root, id)
    }

    /// Whether the container's shim lives, whoever launched it.
    pub fn is_watched(&self, id: &ContainerId) -> bool {
        self.files(id).open_control().is_some()
    }

    /// The containers that still have a process, whoever launched them.
    pub fn running(&self) -> Vec<ContainerId> {
        let runs = |id: &ContainerId| self.is_watched(id) || self.files(id).process().is_some();
        files::list(&self.root).into_iter().filter(runs).collect()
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
    async fn launch(&self, id: &ContainerId, launch: &Launch) -> io::Result<Placed> {
        let files = self.files(id);
        fs::create_dir_all(files.folder()).map_err(at_path(files.folder()))?;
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
            Some(process) => Ok(Placed { node: NODE.into(), pid: process.pid }),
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
        if let Some(mut control) = self.files(id).open_control() {
            // It fails only if the shim has just ended.
            let _ = control.write_all(&[shim::command(signal)]);
        }
    }

    fn memory(&self, id: &ContainerId) -> Option<u64> {
        self.files(id).process()?.resident_bytes()
    }
}

/// Returns when a pipe has no reader left.
async fn closed(pipe: File) {
    if let Ok(pipe) = Sender::from_file(pipe) {
        let _ = pipe.ready(Interest::ERROR).await;
    }
}
