//! The folder of one container.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use rustix::fs::{CWD, Mode, OFlags, mkfifoat, open};
use sateen_job_folder::{read_versioned, write_versioned};
use sateen_machine::at_path;
use sateen_model::ContainerId;
use serde::{Deserialize, Serialize};

use super::process::{self, Process};
use crate::Exit;

pub(super) struct Files(pub(super) PathBuf);

/// The state of a container's latest launch. Only its shim writes it.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct State {
    pub(super) launch: u64,
    /// The machine's boot id, since process ids and start times begin anew after a reboot.
    pub(super) boot: String,
    /// The value of [`var::LAUNCH`](sateen_spec::var::LAUNCH) in the launch's processes.
    pub(super) mark: String,
    pub(super) shim: Option<Process>,
    pub(super) process: Option<Process>,
    pub(super) exit: Option<Exit>,
}

impl State {
    /// The container's first process, if it still runs.
    pub(super) fn process(&self) -> Option<Process> {
        self.process.filter(|first| self.boot == process::boot() && first.is_alive())
    }

    /// The processes that are left if the shim was killed. A shim that exits cleanly leaves none.
    pub(super) fn orphans(&self) -> Vec<Process> {
        match self.exit.is_none() && self.boot == process::boot() {
            true => process::of_launch(self.process(), &self.mark),
            false => Vec::new(),
        }
    }
}

impl Files {
    pub(super) fn of(root: &Path, id: &ContainerId) -> Self {
        Self(root.join(&id.group).join(id.instance.to_string()))
    }

    pub(super) fn folder(&self) -> &Path {
        &self.0
    }

    pub(super) fn log(&self) -> PathBuf {
        self.0.join("log")
    }

    pub(super) fn state(&self) -> State {
        read_versioned(&self.0.join("state.json")).unwrap_or_default()
    }

    pub(super) fn set_state(&self, state: &State) -> io::Result<()> {
        write_versioned(&self.0.join("state.json"), state)
    }

    /// Held by a shim until its container runs or has failed to, so that only one shim starts it.
    pub(super) fn lock(&self) -> io::Result<File> {
        let path = self.0.join("lock");
        let lock = File::create(&path).map_err(at_path(&path))?;
        lock.lock().map(|()| lock).map_err(at_path(&path))
    }

    /// The control pipe. Each launch has its own, so that an order cannot reach a later launch.
    fn control(&self, launch: u64) -> PathBuf {
        self.0.join(format!("control-{launch}"))
    }

    /// Creates the pipe, and returns the shim's end. That is writable too, so it never reads EOF.
    pub(super) fn create_control(&self, launch: u64, previous: u64) -> io::Result<File> {
        let path = self.control(launch);
        // Often there is no old pipe. If this launch's remains, `mkfifoat` fails and says why.
        let _ = (fs::remove_file(self.control(previous)), fs::remove_file(&path));
        let create = || {
            mkfifoat(CWD, &path, Mode::RUSR | Mode::WUSR)?;
            File::options().read(true).write(true).open(&path)
        };
        create().map_err(at_path(&path))
    }

    /// Opens the control pipe for writing. `None` unless a shim holds the other end.
    pub(super) fn open_control(&self, launch: u64) -> Option<File> {
        let flags = OFlags::WRONLY | OFlags::NONBLOCK | OFlags::CLOEXEC;
        open(self.control(launch), flags, Mode::empty()).ok().map(File::from)
    }
}

fn names(folder: &Path) -> impl Iterator<Item = String> + use<> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().into_string().ok())
}

/// Every container that has a folder.
pub(super) fn list(root: &Path) -> Vec<ContainerId> {
    let mut ids = Vec::from_iter(names(root).flat_map(|group| list_group(root, &group)));
    ids.sort();
    ids
}

pub(super) fn list_group(root: &Path, group: &str) -> Vec<ContainerId> {
    let instances = names(&root.join(group)).filter_map(|name| name.parse().ok());
    instances.map(|instance| ContainerId::new(group, instance)).collect()
}
