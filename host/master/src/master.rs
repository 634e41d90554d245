//! What the executor and the RPC service share.

use std::cell::{Cell, OnceCell, RefCell};
use std::collections::BTreeMap;
use std::io;
use std::path::PathBuf;

use sateen_cluster::{Cluster, ContainerId};
use sateen_model::TrainerId;
use sateen_spec::{JobDir, StoredJob, Token};
use tokio::sync::{Mutex, Notify};

use crate::planner::{Event, Planner};
use crate::servers::Servers;
use crate::{InstanceState, MasterStatus, Status};

pub(crate) struct Master<C> {
    pub(crate) dir: JobDir,
    pub(crate) stored: StoredJob,
    pub(crate) token: Token,
    pub(crate) cluster: C,
    pub(crate) planner: RefCell<Planner>,
    /// The planner has observed something.
    pub(crate) changed: Notify,
    /// By server, as they are published.
    pub(crate) addresses: RefCell<BTreeMap<u32, String>>,
    pub(crate) servers: OnceCell<Servers>,
    /// Each trainer's latest. It is locked while the trainer is settled.
    pub(crate) incarnations: BTreeMap<TrainerId, Mutex<u32>>,
    /// Held while a checkpoint is saved.
    pub(crate) saving: Mutex<()>,
    pub(crate) checkpoint: RefCell<Option<PathBuf>>,
    pub(crate) metrics: RefCell<BTreeMap<String, Option<f64>>>,
    /// The highest that the servers have told.
    pub(crate) step: Cell<u64>,
}

impl<C: Cluster> Master<C> {
    pub(crate) fn new(dir: &JobDir, cluster: C) -> io::Result<Self> {
        let stored = dir.stored_job()?;
        Ok(Self {
            dir: dir.clone(),
            token: dir.token()?,
            cluster,
            planner: RefCell::new(Planner::new(&stored.job)),
            changed: Notify::new(),
            addresses: RefCell::default(),
            servers: OnceCell::new(),
            incarnations: stored.job.trainers().map(|id| (id, Mutex::new(0))).collect(),
            saving: Mutex::new(()),
            checkpoint: RefCell::default(),
            metrics: RefCell::default(),
            step: Cell::new(stored.start.step),
            stored,
        })
    }

    pub(crate) fn observe(&self, event: Event) {
        self.planner.borrow_mut().observe(event);
        self.changed.notify_waiters();
    }

    pub(crate) async fn refresh_step(&self) {
        if let Some(servers) = self.servers.get()
            && let Some(step) = servers.step().await
        {
            self.step.update(|known| known.max(step));
        }
    }

    pub(crate) fn status(&self) -> Status {
        Status {
            step: self.step.get(),
            master: MasterStatus { pid: Some(std::process::id()) },
            metrics: self.metrics.borrow().clone(),
            checkpoint: self.checkpoint.borrow().clone(),
            ..bare_status(&self.stored, &self.planner.borrow())
        }
    }

    /// The status, with what has to be asked for.
    pub(crate) async fn measure(&self) -> Status {
        self.refresh_step().await;
        let mut status = self.status();
        for (name, group) in &mut status.groups {
            for instance in
                group.instances.iter_mut().filter(|it| it.state == InstanceState::Running)
            {
                instance.memory_bytes = self.cluster.memory(&ContainerId::new(name, instance.id));
            }
        }
        status
    }
}

/// What can be said of a job without a master.
pub(crate) fn bare_status(stored: &StoredJob, planner: &Planner) -> Status {
    Status {
        name: stored.job.name.clone(),
        state: planner.state(),
        reason: planner.reason().map(str::to_owned),
        step: stored.start.step,
        master: MasterStatus::default(),
        groups: planner.groups(),
        optimizers: stored.optimizers.clone(),
        metrics: BTreeMap::new(),
        checkpoint: None,
    }
}
