//! Decides which containers start and stop, where they run, and how the job ends.
//!
//! [`Planner::observe`] takes in what has happened, and [`Planner::plan`] compares the result with
//! what is wanted. The modules below each hold one part of that.

mod attached;
mod changes;
mod ending;
mod group;
mod instance;
mod mail;
mod memory;
mod nodes;
mod placing;
mod ranks;
mod report;
mod server_change;
mod servers;
mod stored;

use std::collections::BTreeMap;
use std::time::Duration;

use sateen_model::placement::{Ranking, Request};
use sateen_model::{
    Change, ContainerId, Exit, LaunchId, Message, Node, Offer, Refusal, Signal, unknown_group,
};
use sateen_spec::{Job, Readiness, SERVERS};
use sateen_status::Event;
use serde::{Deserialize, Serialize};

pub use attached::Attaching;
use changes::Changes;
use group::Group;
use instance::{Instance, LiveLaunch};
use mail::Mailbox;
use nodes::Nodes;
use placing::Policy;
pub use servers::Shards;

/// Time since the job began.
pub type Time = Duration;

/// Identifies a command until it is answered, which happens exactly once.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Ticket(pub u64);

#[derive(Clone, Debug, PartialEq)]
pub enum Input {
    /// The handlers are initialized, so containers may start.
    Begin,
    /// The answer to [`Action::Place`], or the policy's fault.
    Ranked {
        policy: String,
        ranking: Result<Ranking, String>,
    },
    PolicySwapped {
        policy: String,
        plugin: String,
    },
    /// The cluster's full current list of nodes.
    Nodes(Vec<Offer>),
    /// The cluster keeps a launch for which no node has room, until one has.
    ClusterQueues,
    /// The cluster has put the container on the node of this name.
    Landed(ContainerId, String),
    /// The cluster's reason why a launched container does not run yet.
    Held(ContainerId, String),
    /// The same, for one that waits its turn in a queue. That is repeated for as long as it does.
    Queued(ContainerId, String),
    /// The cluster is about to evict the container.
    Evicted(ContainerId),
    /// The container has started, with this process id.
    Launched(ContainerId, u32),
    Reached(ContainerId, Readiness),
    /// A server listens at this address.
    Announced(ContainerId, String),
    /// The container listens to the master, so it can be asked to stop without a signal.
    Listening(ContainerId),
    GaveUp(ContainerId, String),
    /// The container's heartbeats have stopped.
    Silent(ContainerId),
    Exited(ContainerId, Exit),
    /// The answer to [`Action::AwaitHandlers`].
    HandlersCaughtUp(u64),
    /// The servers have filled their shards, and there is a shard map.
    Assigned,
    Shards(Shards),
    /// A server is silent, and its backups have taken over all that it held.
    Superseded(ContainerId),
    /// The last copy of a shard is gone. Unless the job `rewinds` to a checkpoint, it fails.
    Lost {
        reason: String,
        rewinds: bool,
    },
    /// The job rewinds to its start, so every group that has connected to the servers runs again.
    BackAtStart,
    ExitReported(ContainerId),
    /// Fails the job with a root cause, which outranks containers' failures. The model is saved.
    Fail(String),
    /// The servers can no longer train, or be trusted to save.
    Broken(String),
    /// The outcome of saving the job's last checkpoint.
    Saved(Result<(), String>),
    Stop {
        force: bool,
    },
    Abort(String),
    Change {
        ticket: Ticket,
        change: Change,
        limit: Duration,
    },
    Send {
        ticket: Ticket,
        group: Option<String>,
        message: Message,
        limit: Duration,
    },
    Answered {
        id: ContainerId,
        message: Ticket,
        outcome: Result<(), String>,
    },
}

#[derive(Clone, Debug, PartialEq)]
pub enum Action {
    /// Asks a placement policy to rank nodes. A policy has one such request at a time.
    Place {
        policy: String,
        request: Request,
    },
    /// Starts a container. A new master repeats this for each launch not known to have ended.
    Launch {
        which: LaunchId,
        node: String,
        instances: u32,
    },
    Signal(LaunchId, Signal),
    /// Waits for the handlers to catch up with this many events, since they may still act on them.
    AwaitHandlers(u64),
    /// Has the servers fill their shards, from a checkpoint if there is one.
    Assign,
    /// Asks a trainer to leave at the end of its step, or of its piece.
    Dismiss(ContainerId),
    /// Tells the roster of a trainer that has exited. Unless it `leaves`, no later step can close
    /// without it, so a checkpoint holds only steps that all took part in.
    ReportExit {
        trainer: ContainerId,
        leaves: bool,
    },
    Save {
        completed: bool,
    },
    Answer(Ticket, Result<String, Refusal>),
    Record(Event),
}

/// Of two endings, the later in this list wins, so that a report names the root cause: a trainer
/// that fails because the servers did is only a symptom.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd, Serialize, Deserialize)]
enum Ending {
    Completed,
    Stopped,
    Failed,
    CannotTrain,
    Broken,
}

/// Something that is asked of the executor once.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Task {
    Due,
    Begun,
    Done,
}

impl Task {
    /// Marks a due task as begun. True only the first time, and only if the task is needed.
    fn begin(&mut self) -> bool {
        let due = *self == Self::Due;
        if due {
            *self = Self::Begun;
        }
        due
    }
}

#[derive(Debug)]
pub struct Planner {
    /// All groups. The servers, if there are any, come first.
    groups: Vec<Group>,
    nodes: Nodes,
    /// Whether nodes come and go, as in a cluster.
    nodes_can_change: bool,
    cluster_queues: bool,
    policies: BTreeMap<String, Policy>,
    changes: Changes,
    mail: Mailbox,
    launch_timeout: Duration,
    heartbeat_timeout: Duration,
    /// How long the servers may take to get ready, and their deadline if they were relaunched.
    timeout: Duration,
    start_limit: Option<Time>,
    /// The number of shards, and of copies of each.
    shard_count: u32,
    replicas: u32,
    shards: Option<Shards>,
    begun: bool,
    /// Whether everything that can run has been launched once.
    running: bool,
    /// The count of all launches so far, which numbers them.
    launches: u64,
    /// The count of events so far. `handler_progress` has how many the handlers were asked to catch up
    /// with and how many they have seen, or is `None` in a job without handlers.
    events: u64,
    handler_progress: Option<(u64, u64)>,
    assign: Task,
    save: Task,
    ending: Option<(Ending, Option<String>)>,
    force: bool,
    now: Time,
    actions: Vec<Action>,
}

impl Planner {
    pub fn new(job: &Job, shard_count: u32, nodes: Vec<Node>) -> Self {
        let with_servers = if job.servers.is_some() { Task::Due } else { Task::Done };
        let policy = |(name, used): (&String, &sateen_spec::PluginUse)| {
            (name.clone(), Policy::new(&used.plugin, nodes.len()))
        };
        Self {
            groups: Group::all(job),
            policies: job.placements.iter().map(policy).collect(),
            nodes: Nodes::new(nodes),
            nodes_can_change: !job.is_local(),
            cluster_queues: false,
            changes: Changes::default(),
            mail: Mailbox::default(),
            launch_timeout: job.launch_timeout,
            heartbeat_timeout: job.coordination.heartbeat_timeout,
            timeout: job.timeout,
            start_limit: None,
            shard_count,
            replicas: job.servers.as_ref().map_or(0, |servers| servers.replicas),
            shards: None,
            begun: false,
            running: false,
            launches: 0,
            events: 0,
            handler_progress: (!job.handlers.is_empty()).then_some((0, 0)),
            assign: with_servers,
            save: with_servers,
            ending: None,
            force: false,
            now: Time::ZERO,
            actions: Vec::new(),
        }
    }

    pub fn observe(&mut self, input: Input, now: Time) {
        self.now = now;
        match input {
            Input::Begin if self.begun || self.is_ending() => {}
            Input::Begin => {
                self.begun = true;
                self.record(Event::JobStarted);
            }
            Input::Ranked { policy, ranking } => self.ranked(&policy, ranking),
            Input::PolicySwapped { policy, plugin } => self.policy_swapped(&policy, plugin),
            Input::Nodes(offers) => self.offered(offers),
            Input::ClusterQueues => self.cluster_queues = true,
            Input::Landed(id, node) => self.landed(&id, &node),
            Input::Held(id, why) => self.with_life(&id, |life| life.held = Some(why)),
            Input::Queued(id, why) => {
                self.with_life(&id, |life| (life.held, life.is_queued) = (Some(why), true));
                if id.group == SERVERS && !self.is_ready() {
                    self.start_limit = Some(now + self.timeout);
                }
            }
            Input::Evicted(id) => {
                self.with_life(&id, |life| life.evicted = Some(now).filter(|_| id.group == SERVERS))
            }
            Input::Launched(id, pid) => self.launched(&id, pid),
            Input::Reached(id, readiness) => self.reached(&id, readiness),
            Input::Announced(id, address) => self.announced(&id, address),
            // A server listens only for its log levels.
            Input::Listening(id) => self.with_life(&id, |life| life.listens = id.group != SERVERS),
            Input::GaveUp(id, reason) => self.with_life(&id, |life| life.give_up(reason, now)),
            Input::Silent(id) if self.is_attached(&id.group) => self.lease_lapsed(&id),
            Input::Silent(id) => self.with_life(&id, |life| life.silent = true),
            Input::Exited(id, exit) => self.exited(&id, &exit),
            Input::HandlersCaughtUp(events) => {
                self.handler_progress.iter_mut().for_each(|(_, seen)| *seen = events.max(*seen))
            }
            Input::Assigned => self.assign = Task::Done,
            Input::Shards(shards) => self.shards = Some(shards),
            Input::Superseded(id) => self.with_life(&id, |life| life.superseded = true),
            Input::Lost { reason, rewinds } => self.lost(reason, rewinds),
            Input::BackAtStart => self.rewind_groups(|group| group.has_connected),
            Input::Fail(reason) => self.end(Ending::CannotTrain, Some(reason)),
            Input::ExitReported(id) => {
                self.instance_mut(&id).into_iter().for_each(|it| it.settling = None)
            }
            Input::Broken(reason) => self.broken(reason),
            Input::Saved(saved) => self.saved(saved),
            Input::Stop { force } => self.stop(force),
            Input::Abort(_) if self.is_ending() => {}
            Input::Abort(reason) => self.end(Ending::Failed, Some(reason)),
            Input::Change { ticket, change, limit } => self.queue_change(ticket, change, limit),
            Input::Send { ticket, group, message, limit } => {
                self.post(ticket, group.as_deref(), message, limit)
            }
            Input::Answered { id, message, outcome } => self.mail.answered(&id, message, outcome),
        }
    }

    pub fn plan(&mut self, now: Time) -> Vec<Action> {
        self.now = now;
        // An attached process ends at once, which may let the plan go further.
        self.advance_all();
        while self.let_go_of_attached() {
            self.advance_all();
        }
        self.send_signals();
        self.settle_mail();
        std::mem::take(&mut self.actions)
    }

    fn advance_all(&mut self) {
        if !self.is_ending() {
            self.stop_drained();
        }
        self.advance_changes();
        if self.begun && !self.is_ending() {
            self.start_groups();
            self.assign_if_due();
        }
        self.end_if_due();
        if self.is_ending() {
            self.wind_down();
        } else if self.begun {
            self.place();
            self.notice_shortages();
            self.running = self.running || self.has_started();
        }
    }

    /// When [`Self::plan`] must be called again, even if nothing has happened.
    pub fn deadline(&self) -> Option<Time> {
        let groups = self.groups.iter().flat_map(|group| group.deadlines(self.launch_timeout));
        let start = (!self.is_ready()).then_some(self.start_limit.unwrap_or(self.timeout));
        let all = groups.chain(start).chain(self.changes.deadlines()).chain(self.mail.deadlines());
        // Whatever is past its deadline and still pending waits for an input, not for time.
        all.filter(|&deadline| deadline > self.now).min()
    }

    /// Whether the servers, if there are any, have their shards.
    pub fn is_ready(&self) -> bool {
        self.assign == Task::Done
    }

    fn record(&mut self, event: Event) {
        self.events += 1;
        self.actions.push(Action::Record(event));
    }

    /// A group's index in `groups`.
    fn find(&self, name: &str) -> Result<usize, Refusal> {
        let names = self.groups.iter().map(|group| group.spec.name.as_str());
        names.clone().position(|known| known == name).ok_or_else(|| unknown_group(name, names))
    }

    fn group(&self, name: &str) -> Option<&Group> {
        self.groups.iter().find(|group| group.spec.name == name)
    }

    fn instance(&self, id: &ContainerId) -> Option<&Instance> {
        self.group(&id.group)?.instances.get(id.instance as usize)
    }

    fn instance_mut(&mut self, id: &ContainerId) -> Option<&mut Instance> {
        let group = self.groups.iter_mut().find(|group| group.spec.name == id.group)?;
        group.instances.get_mut(id.instance as usize)
    }

    fn with_life(&mut self, id: &ContainerId, change: impl FnOnce(&mut LiveLaunch)) {
        self.instance_mut(id).and_then(Instance::life_mut).map(change);
    }
}

#[cfg(test)]
mod tests;
