//! All that outlives a process in one run.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;

use sateen_fleet::Fleet;
use sateen_model::{OptimizerPlan, ServerId, ShardMap};

use crate::cluster::Cluster;
use crate::follower::Following;
use crate::history::History;
use crate::job::{Job, OPTIMIZERS};
use crate::master::{Master, Trainers};
use crate::network::Network;
use crate::optimizer::{Plugin, named};
use crate::server::Server;
use crate::waiting::Notify;

pub(crate) struct World {
    pub(crate) job: Job,
    pub(crate) network: Network,
    /// Those that live, whatever the master believes.
    pub(crate) servers: RefCell<BTreeMap<ServerId, Rc<Server>>>,
    pub(crate) cluster: RefCell<Cluster>,
    pub(crate) trainers: Trainers,
    pub(crate) master: RefCell<Option<Rc<Master>>>,
    /// The fleet, as a master has last stored it, and the map in that.
    pub(crate) record: RefCell<String>,
    pub(crate) map: RefCell<Option<Arc<ShardMap>>>,
    /// By their tags.
    pub(crate) plugins: RefCell<Vec<Plugin>>,
    /// The tag of a plugin that the user wants swapped in.
    pub(crate) offer: Cell<Option<usize>>,
    pub(crate) wants_save: Cell<bool>,
    pub(crate) history: RefCell<History>,
    /// The histories that the job has gone back from.
    pub(crate) past: RefCell<Vec<History>>,
    pub(crate) following: Following,
    /// There is something for the master to look at.
    pub(crate) changed: Notify,
    /// A master has shown a map or a plan.
    pub(crate) shown: Notify,
}

impl World {
    pub(crate) fn new() -> Rc<Self> {
        let (job, plan) =
            (Job::pick(), OptimizerPlan::first(&OPTIMIZERS.map(|it| (it.into(), named(0))).into()));
        let fleet = Fleet::new(job.sharding.count() as u32, job.replicas as u32, plan);
        let (network, servers, master, map, offer, wants_save, history, changed, shown) =
            Default::default();
        Rc::new(Self {
            cluster: Cluster::new(job.servers).into(),
            trainers: Trainers::new(job.trainers),
            record: serde_json::to_string(&fleet).expect("a fleet can be encoded").into(),
            plugins: vec![Plugin::default()].into(),
            past: RefCell::default(),
            following: Following::default(),
            job,
            network,
            servers,
            master,
            map,
            offer,
            wants_save,
            history,
            changed,
            shown,
        })
    }

    pub(crate) fn server(&self, id: ServerId) -> Option<Rc<Server>> {
        self.servers.borrow().get(&id).cloned()
    }

    pub(crate) fn master(&self) -> Option<Rc<Master>> {
        self.master.borrow().clone().filter(|master| master.process.lives())
    }

    /// After the loss of a last copy, the job goes back to its start, as to a checkpoint. The fleet
    /// goes on, with whatever swap it was in.
    pub(crate) fn start_over(self: &Rc<Self>) {
        self.servers.take().values().for_each(|server| server.process.kill());
        self.cluster.borrow_mut().start_over();
        self.trainers.start_over();
        self.past.borrow_mut().push(self.history.borrow_mut().start_over());
        Master::start(self);
    }

    /// Processes and the world refer to each other, and would never be freed.
    pub(crate) fn clear(&self) {
        drop((self.servers.take(), self.master.take()));
    }
}
