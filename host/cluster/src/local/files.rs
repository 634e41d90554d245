//! The folder of one container.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use rustix::fs::{CWD, Mode, OFlags, mkfifoat, open};
use sateen_model::ContainerId;
use sateen_spec::{at_path, read_versioned, write_versioned};
use serde::{Deserialize, Serialize};

use super::process::Process;
use crate::Exit;

pub(super) struct Files(pub(super) PathBuf);

/// Only the shim writes it.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct State {
    pub(super) process: Option<Process>,
    pub(super) exit: Option<Exit>,
}

impl Files {
    pub(super) fn of(root: &Path, id: &ContainerId) -> Self {
        Self(root.join(&id.group).join(id.instance.to_string()))
    }

    pub(super) fn folder(&self) -> &Path {
        &self.0
    }

    pub(super) fn launch(&self) -> PathBuf {
        self.0.join("launch.json")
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

    /// Only the log goes on from one launch to the next.
    pub(super) fn forget_last_launch(&self) {
        for name in ["state.json", "control"] {
            // Usually there was none. If one stays, making the new pipe fails and says why.
            let _ = fs::remove_file(self.0.join(name));
        }
    }

    /// The container's first process, if it still runs.
    pub(super) fn process(&self) -> Option<Process> {
        self.state().process.filter(Process::is_alive)
    }

    /// The shim's end of the pipe. It is open for writing too, so that it never reads an end.
    pub(super) fn create_control(&self) -> io::Result<File> {
        let path = self.0.join("control");
        let create = || {
            mkfifoat(CWD, &path, Mode::RUSR | Mode::WUSR)?;
            File::options().read(true).write(true).open(&path)
        };
        create().map_err(at_path(&path))
    }

    /// `None` unless a shim holds the other end.
    pub(super) fn open_control(&self) -> Option<File> {
        let flags = OFlags::WRONLY | OFlags::NONBLOCK | OFlags::CLOEXEC;
        open(self.0.join("control"), flags, Mode::empty()).ok().map(File::from)
    }
}

/// Every container that has a folder.
pub(super) fn list(root: &Path) -> Vec<ContainerId> {
    let names = |folder: &Path| {
        let entries = fs::read_dir(folder).into_iter().flatten().flatten();
        entries.filter_map(|entry| entry.file_name().into_string().ok())
    };
    let mut ids = Vec::new();
    for group in names(root) {
        let instances = names(&root.join(&group)).filter_map(|name| name.parse().ok());
        ids.extend(instances.map(|instance| ContainerId::new(&group, instance)));
    }
    ids.sort();
    ids
}
