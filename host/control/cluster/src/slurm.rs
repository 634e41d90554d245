//! Containers as Slurm jobs, or as the steps of an allocation that the user already has.
//!
//! Each launch is a [`task`], which runs the container under the same shim as on one machine. All
//! nodes share the job's folder. The master hears of starts and exits from the tasks themselves, so
//! it asks Slurm only about those that wait or do not answer.

mod launch;
mod nodes;
mod queue;
pub(crate) mod site;
mod submission;
pub(crate) mod task;

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::net::IpAddr;
use std::rc::Rc;
use std::time::Duration;

use async_trait::async_trait;
use futures::future::join_all;
use sateen_credentials::Credentials;
use sateen_job_folder::JobDir;
use sateen_model::{ContainerId, LaunchId, Node};
use sateen_spec::{Job, MASTER, SERVERS, var};
use tokio::sync::{Notify, watch};
use tokio::time::{sleep, sleep_until, timeout};

use crate::{Cluster, Exit, Launch, Local, Offer, Progress, Signal, Usage};
use launch::TaskLaunch;
use queue::{Entry, LEAST_AGE, Queue};
pub(crate) use submission::{Submission, preview};
use task::{Record, TaskLink};

/// How often Slurm is asked about a job in which nothing is amiss.
const IDLE_POLL: Duration = Duration::from_secs(60);
/// The least time between two looks at the nodes, which a container's end brings forward.
const OFFER_PAUSE: Duration = Duration::from_secs(5);
/// The time limit for a task's usage: `status` would rather leave a figure out than wait for it.
const USAGE_LIMIT: Duration = Duration::from_secs(2);
/// By default a job ends this long before its time limit, or a quarter of the limit if that is less.
const SAVE_BEFORE: Duration = Duration::from_secs(300);

pub(crate) struct Slurm {
    queue: Queue,
    job: Job,
    credentials: Credentials,
    local: Local,
    offers: RefCell<Vec<Offer>>,
    launches: RefCell<BTreeMap<LaunchId, Rc<Channel>>>,
    /// The launches that were cancelled, until Slurm shows that they have ended.
    killed: RefCell<BTreeSet<LaunchId>>,
    /// Notified when a launch has ended.
    released: Notify,
}

/// How the master reaches one launch.
#[derive(Default)]
struct Channel {
    signal: watch::Sender<Option<Signal>>,
    link: RefCell<Option<TaskLink>>,
}

impl Slurm {
    pub(crate) async fn open(dir: &JobDir, job: &Job) -> io::Result<Self> {
        let queue = Queue::new(dir, Submission::read(dir)?);
        Ok(Self {
            offers: nodes::offers(&queue, job).await?.into(),
            queue,
            job: job.clone(),
            credentials: dir.credentials()?,
            local: Local::of(dir)?,
            launches: RefCell::default(),
            killed: RefCell::default(),
            released: Notify::new(),
        })
    }

    fn channel(&self, which: &LaunchId) -> Rc<Channel> {
        self.launches.borrow_mut().entry(which.clone()).or_default().clone()
    }

    /// Cancels again what is still in the queue, as after a time without the controller.
    async fn cancel_leftovers(&self) -> io::Result<()> {
        let killed = self.killed.borrow().clone();
        let listing = self.queue.try_listing(LEAST_AGE).await?;
        let left = Vec::from_iter(listing.unended().filter(|(which, _)| killed.contains(which)));
        let is_left = |which: &LaunchId| left.iter().any(|(other, _)| other == which);
        self.killed.borrow_mut().retain(|which| is_left(which) || !killed.contains(which));
        self.queue.cancel(left.iter().filter(|it| !it.1.is_completing()).map(|it| &*it.1.id)).await
    }

    /// How long before the end of `entry` the job must begin to save.
    fn margin(&self, entry: &Entry) -> Option<Duration> {
        let given = self.job.slurm.as_ref()?.save_before;
        Some(given.unwrap_or(SAVE_BEFORE.min(entry.limit? / 4)))
    }
}

#[async_trait(?Send)]
impl Cluster for Slurm {
    fn nodes(&self, _: &[Node]) -> Vec<Offer> {
        self.offers.borrow().clone()
    }

    async fn run(
        &self,
        which: &LaunchId,
        node: &str,
        launch: &Launch,
        tell: &dyn Fn(Progress),
    ) -> Exit {
        let exit = TaskLaunch::new(self, which, node, launch, tell).run().await;
        self.launches.borrow_mut().remove(which);
        self.released.notify_one();
        exit
    }

    fn signal(&self, which: &LaunchId, signal: Signal) {
        self.channel(which).signal.send_modify(|sent| *sent = Some(signal).max(*sent));
    }

    async fn usage(&self) -> BTreeMap<ContainerId, Usage> {
        let launches = self.launches.borrow().clone();
        let measure = async |(which, channel): (LaunchId, Rc<Channel>)| {
            let link = channel.link.borrow().clone()?;
            Some((which.id, timeout(USAGE_LIMIT, link.usage()).await.ok()?.ok()??))
        };
        let own = ContainerId::new(MASTER, 0);
        let (usage, others) =
            tokio::join!(self.local.usage_of(&own), join_all(launches.into_iter().map(measure)));
        others.into_iter().flatten().chain(usage.map(|usage| (own, usage))).collect()
    }

    /// Watches no memory, since each task enforces its own limit.
    async fn monitor(&self, tell: &dyn Fn(Vec<Offer>)) {
        loop {
            sleep(OFFER_PAUSE).await;
            let _ = timeout(IDLE_POLL, self.released.notified()).await;
            if let Err(error) = self.cancel_leftovers().await {
                tracing::warn!("{error}");
            }
            match nodes::offers(&self.queue, &self.job).await {
                Ok(offers) if offers == *self.offers.borrow() => {}
                Ok(offers) => {
                    self.offers.replace(offers.clone());
                    tell(offers);
                }
                Err(error) => tracing::warn!("cannot list the nodes: {error}"),
            }
        }
    }

    fn queues(&self) -> bool {
        self.queue.submission.allocation.is_none()
    }

    fn host_of(&self, which: &LaunchId) -> Option<IpAddr> {
        Some(Record::read(&self.local, which)?.address.ip())
    }

    /// Only the master's and the servers' limits count. Any other container is restarted at its own.
    async fn expiring(&self) -> String {
        loop {
            let listing = self.queue.listing(IDLE_POLL).await;
            let holds_model = |group: &str| [MASTER, SERVERS].contains(&group);
            let vital = listing.tasks.iter().filter(|(which, _)| holds_model(&which.id.group));
            let due =
                vital.map(|(_, entry)| entry).chain(&listing.allocation).filter_map(|entry| {
                    Some(
                        listing.taken
                            + entry
                                .left
                                .filter(|_| entry.runs())?
                                .saturating_sub(self.margin(entry)?),
                    )
                });
            match due.min().filter(|&due| due < listing.taken + IDLE_POLL) {
                None => sleep_until(listing.taken + IDLE_POLL).await,
                Some(due) => {
                    sleep_until(due).await;
                    return "Slurm's time limit is near; go on from its checkpoint with `--resume`"
                        .into();
                }
            }
        }
    }

    fn own_node(&self) -> Option<String> {
        std::env::var(var::NODE).ok()
    }
}
