//! A job's masters, as containers of the machine that they run on.

use std::collections::BTreeMap;
use std::io;

use sateen_job_folder::JobDir;
use sateen_model::ContainerId;
use sateen_spec::{Job, MASTER, MASTER_COMMAND, SecretSource, var};

use crate::listening::{listen_on, own_address};
use crate::{Launch, Local};

/// With a standby to take over, a silent master is given this many time-outs to wake and exit.
const SPARED_TIMEOUTS: u32 = 10;

/// Which of a job's masters a process is.
#[derive(Clone, Copy, Default)]
pub struct MasterSlot {
    /// The instance number, from 0. A standby has its own, and keeps it when it takes over.
    pub number: u32,
    /// Whether this master was started only to stop a job whose masters are all dead.
    pub rescues: bool,
}

impl Local {
    /// Whether a master is alive on this machine, or a shim that will start one.
    pub(crate) fn has_master(&self) -> bool {
        self.known_of(MASTER).iter().any(|id| self.is_alive(id))
    }

    /// The caller must hold the job's lock.
    pub(crate) async fn launch_master(&self, dir: &JobDir, slot: MasterSlot) -> io::Result<()> {
        let mut next = self.latest(&ContainerId::new(MASTER, slot.number));
        next.launch += 1;
        let job = dir.stored_job()?.job;
        let mut launch = master_launch(dir, &job, slot);
        if let Some(name) = &job.listen {
            listen_on(own_address(name)?, &mut launch.env);
        }
        self.launch(&next, &launch).await.map(drop)
    }
}

/// How to launch a master. It runs under a shim like any container, and the shim keeps its log.
pub(crate) fn master_launch(dir: &JobDir, job: &Job, slot: MasterSlot) -> Launch {
    let config = &job.coordination;
    let mut command = Vec::from(
        ["sateen", MASTER_COMMAND, &job.name, &slot.number.to_string()].map(String::from),
    );
    command.extend(slot.rescues.then(|| "--rescue".into()));
    let spared = if config.standby_masters > 0 { SPARED_TIMEOUTS } else { 1 };
    Launch {
        command,
        folder: dir.run(),
        env: BTreeMap::from(
            [(var::HOME, &*dir.home().to_string_lossy()), (var::LOG, "info")]
                .map(|(name, value)| (name.into(), value.into())),
        ),
        bin: dir.bin(),
        // Containers must not inherit secrets through the environment, which cannot be renewed.
        unset: job.secrets.values().filter_map(SecretSource::variable).collect(),
        spare_daemons: true,
        revive: (!slot.rescues).then(|| config.heartbeat_timeout * spared),
        logs: job.logs,
        hidden: dir.secrets().hidden_file().to_owned(),
        ..Launch::default()
    }
}
