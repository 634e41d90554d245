//! Random jobs in a world that answers in any order, and where anything can fail at any time.
//!
//! The world keeps its own books, and checks every action against them. Its masters die too, with
//! any part of their last actions undone.

use std::collections::BTreeSet;
use std::fmt::Write;

use fastrand::Rng;
use sateen_fleet::{ShardProgress, View};
use sateen_model::{Records, Resources, Seen, ServerId};

use super::*;
use crate::containers::changes::UNASKED;

const SEEDS: u64 = 2000;
const SHARDS: u32 = 4;
/// After this, nothing new goes wrong and the job is stopped.
const WILD_TURNS: u32 = 400;

fn random_job(random: &mut Rng) -> Job {
    let mut text = "placements.other.plugin = 'pack'\ncluster.launch_timeout = '3s'\n".to_owned();
    let node = |n| {
        format!(
            "{{ name = 'n{n}', rack = 'r{}', cpus = {}, memory = '{}GiB' }}",
            n % 2,
            random.u8(1..5),
            random.u8(1..5)
        )
    };
    writeln!(text, "cluster.nodes = [{}]", Vec::from_iter((0..3).map(node)).join(", ")).unwrap();
    text += if random.bool() { "handlers.h.plugin = 'h'\n" } else { "" };
    let mut earlier: Vec<(u8, bool)> = Vec::new();
    for name in 0..random.u8(1..4) {
        let (trainer, service) = (name == 0 && random.u8(..3) == 0, random.u8(..4) == 0);
        let mut pick = |choices: &[&'static str]| choices[random.usize(..choices.len())];
        writeln!(
            text,
            "[groups.g{name}]\ncommand = ['a']\ntrainer = {trainer}\nservice = {service}
            instances = {}\ncpus = {}\nmemory = '{}MiB'\nready = '{}'\nmax_restarts = {}
            may_fail = {}\nplacement = '{}'\nstop_grace = '2s'",
            pick(&["1", "2", "3"]),
            pick(&["0.1", "0.5", "1", "2"]),
            pick(&["1", "512", "1024"]),
            pick(&["started", "connected", "signalled"]),
            pick(&["0", "2", "50"]),
            pick(&["true", "false"]),
            pick(&["default", "other"]),
        )
        .unwrap();
        for &(other, is_service) in &earlier {
            match pick(&["", "ready", if is_service { "" } else { "completed" }]) {
                "" => {}
                condition => writeln!(text, "after.g{other} = '{condition}'").unwrap(),
            }
        }
        earlier.push((name, service));
    }
    job(&text)
}

struct World {
    random: Rng,
    job: Job,
    planner: Planner,
    now: Time,
    /// What will be observed, in any order.
    answers: Vec<Input>,
    /// From its launch until its exit is observed, each container's node.
    alive: BTreeMap<ContainerId, String>,
    /// Each container's latest launch, and what a master that asks would learn of it.
    launches: BTreeMap<ContainerId, (u64, Vec<Input>)>,
    /// Those whose process can still exit.
    running: Vec<ContainerId>,
    /// The nodes that a container's policy last allowed.
    allowed: BTreeMap<ContainerId, Vec<String>>,
    /// Each unanswered command, with the time by which it must be answered.
    tickets: BTreeMap<Ticket, Time>,
    next_ticket: u64,
    delivered: BTreeSet<(u64, ContainerId)>,
    saved: bool,
    /// The servers that have shards, and the trainers that steps would wait for.
    holders: BTreeSet<ServerId>,
    roster: BTreeSet<ContainerId>,
    /// What has come up, to show that the seeds reach it.
    seen: BTreeSet<String>,
}

impl World {
    fn asks(&self, id: &ContainerId) -> Resources {
        self.job.group(&id.group).map(|group| group.needs.resources).unwrap_or_default()
    }

    /// As a fleet would, whose moves take any time, and whose copies may be too few.
    fn move_shards(&mut self, view: View) {
        let held = self.holders.len();
        self.holders.retain(|server| view.servers.contains_key(server));
        if self.holders.is_empty() || (self.holders.len() < held && self.random.bool()) {
            let rewinds = !self.planner.is_ending() && self.random.u8(..4) > 0;
            self.seen.extend(rewinds.then(|| "rewound".into()));
            self.holders.clear();
            return self.planner.observe(Input::Lost { reason: "lost".into(), rewinds }, self.now);
        }
        let staying =
            BTreeSet::from_iter(view.servers.iter().filter(|it| !it.1.leaves).map(|it| *it.0));
        if view.is_complete && !staying.is_empty() && self.random.bool() {
            self.holders = staying.clone();
        }
        let census = ShardProgress {
            is_settled: view.is_complete && self.holders == staying,
            ..ShardProgress::default()
        };
        self.planner.observe(
            Input::Shards(Shards { view, census, holders: self.holders.clone() }),
            self.now,
        );
    }

    fn decide(&mut self) -> Vec<Action> {
        let (mut actions, mut seen) = (Vec::new(), None);
        while seen.replace(self.planner.view()) != Some(self.planner.view()) {
            if self.planner.is_serving() {
                self.move_shards(self.planner.view());
            }
            actions.extend(self.planner.plan(self.now));
        }
        actions
    }

    fn plan(&mut self) {
        let actions = self.decide();
        self.execute(actions);
        assert!(self.tickets.values().all(|&limit| self.now <= limit), "a command is overdue");
        if self.planner.changes.is_idle() && self.planner.is_serving() && !self.planner.is_ending()
        {
            assert!(
                self.roster.iter().all(|id| self.planner.instance(id).is_some()),
                "steps wait for nobody"
            );
        }
    }

    fn replace_master(&mut self) {
        let (mut actions, mut records) = (self.decide(), Records::default());
        self.planner.store(&mut records).unwrap();
        let is_stored = |it: &Action| matches!(it, Action::Record(_) | Action::Answer(..));
        actions.retain(|action| is_stored(action) || self.random.bool());
        self.execute(actions);
        // Only what containers say is sent again.
        self.answers.retain(|it| matches!(it, Input::Reached(..) | Input::Announced(..)));
        self.answers.push(Input::Begin);
        self.planner =
            Planner::restore(&self.job, SHARDS, self.job.nodes.clone(), &records).unwrap();

        let mut again = Records::default();
        let actions = std::mem::take(&mut self.planner.actions);
        self.planner.store(&mut again).unwrap();
        assert_eq!(
            serde_json::to_string(&again).unwrap(),
            serde_json::to_string(&records).unwrap()
        );
        self.execute(actions);
    }

    fn execute(&mut self, actions: Vec<Action>) {
        for action in actions {
            match action {
                Action::Place { policy, request } => self.rank(policy, &request),
                Action::Launch { which, node, instances } => self.launch(which, node, instances),
                Action::Signal(which, signal) => self.signal(&which, signal),
                Action::AwaitHandlers(events) => self.answers.push(Input::HandlersCaughtUp(events)),
                Action::Assign => self.answers.push(Input::Assigned),
                Action::Dismiss(_) => _ = self.seen.insert("dismissed".into()),
                Action::ReportExit { trainer, leaves } => {
                    self.roster.retain(|other| !leaves || *other != trainer);
                    self.answers.push(Input::ExitReported(trainer));
                }
                Action::Save { .. } => {
                    assert!(self.alive.keys().all(|id| id.group == SERVERS), "saved too early");
                    self.answers.push(Input::Saved(if self.random.u8(..9) > 0 {
                        Ok(())
                    } else {
                        Err("full".into())
                    }));
                }
                Action::Answer(UNASKED, answer) => {
                    self.seen.extend(answer.map(|_| "relieved".into()))
                }
                Action::Answer(ticket, answer) => {
                    assert!(self.tickets.remove(&ticket).is_some(), "answered twice");
                    let words = answer.unwrap_or_default();
                    self.seen.extend(
                        ["scaled", "restarted", "handled", "scaled `servers`", "restarted servers"]
                            .into_iter()
                            .filter(|it| words.contains(it))
                            .map(|it| it.replace([' ', '`'], "")),
                    );
                }
                Action::Record(event) => {
                    self.seen.insert(
                        serde_json::to_value(event).unwrap()["kind"].as_str().unwrap().into(),
                    );
                }
            }
        }
    }

    fn rank(&mut self, policy: String, request: &Request) {
        let verdict =
            |_| if self.random.u8(..4) == 0 { Err("no".into()) } else { Ok(self.random.f64()) };
        let verdicts: Vec<_> = request.nodes.iter().map(verdict).collect();
        let faults = self.random.u8(..10) == 0;
        let allowed =
            request.nodes.iter().zip(&verdicts).filter(|(_, verdict)| !faults && verdict.is_ok());
        self.allowed.insert(
            request.container.clone(),
            allowed.map(|(it, _)| it.node.name.clone()).collect(),
        );
        let ranking =
            if faults { Err("trapped".into()) } else { Ok(Ranking { verdicts, ask_again: None }) };
        self.answers.push(Input::Ranked { policy, ranking });
    }

    fn launch(&mut self, LaunchId { id, launch }: LaunchId, node: String, instances: u32) {
        if let Some((known, told)) = self.launches.get(&id).filter(|(known, _)| *known >= launch) {
            assert!(*known == launch && self.alive[&id] == node, "an old launch came back");
            self.seen.insert("adopted".into());
            return self.answers.push(told[0].clone());
        }
        // One that is being scaled away is still launched if an earlier master had meant to.
        let leaves = self.planner.is_stopping(&LaunchId { id: id.clone(), launch }) == Ok(true);
        assert!(
            (id.instance < instances || leaves) && self.allowed[&id].contains(&node),
            "placed against its policy"
        );
        assert!(self.alive.insert(id.clone(), node.clone()).is_none(), "{id} runs twice");
        let asks = self.alive.iter().filter(|(_, on)| **on == node).map(|(id, _)| self.asks(id));
        let (cpus, memory) =
            asks.fold((0, 0), |sum, asks| (sum.0 + asks.millicpus, sum.1 + asks.memory));
        let node = self.job.nodes.iter().find(|it| it.name == node).unwrap();
        assert!(Some(cpus) <= node.millicpus && Some(memory) <= node.memory, "over capacity");
        let outcome = match self.random.u8(..40) {
            0 => Input::Exited(id.clone(), Exit::NotStarted("missing".into())),
            _ => Input::Launched(id.clone(), 1),
        };
        self.answers.push(outcome.clone());
        self.launches.insert(id, (launch, vec![outcome]));
    }

    fn signal(&mut self, LaunchId { id, launch }: &LaunchId, signal: Signal) {
        assert_eq!(self.launches[id].0, *launch);
        if self.holders.contains(&ServerId(*launch)) && !self.planner.force {
            assert!(self.alive.keys().all(|id| id.group == SERVERS), "servers stop last");
        }
        if signal == Signal::Kill || self.random.bool() {
            self.exit(id, Exit::Signal(9));
        }
    }

    fn exit(&mut self, id: &ContainerId, exit: Exit) {
        if let Some(place) = self.running.iter().position(|other| other == id) {
            let exited = Input::Exited(self.running.remove(place), exit);
            self.launches.get_mut(id).unwrap().1.push(exited.clone());
            // A master learns that a container runs before it learns of its end.
            if !self.answers.contains(&Input::Launched(id.clone(), 1)) {
                self.answers.push(exited);
            }
        }
    }

    fn observe(&mut self, input: Input) {
        match &input {
            Input::Launched(id, _) if self.launches[id].1.len() > 1 => {
                self.answers.push(self.launches[id].1[1].clone());
            }
            Input::Launched(id, _) if !self.running.contains(id) => {
                self.running.push(id.clone());
                let signals = id.group == SERVERS || self.random.u8(..10) > 0;
                self.answers.extend(signals.then(|| match id.group == SERVERS {
                    true => Input::Announced(id.clone(), String::new()),
                    false => Input::Reached(id.clone(), Readiness::Signalled),
                }));
            }
            Input::Exited(id, _) => {
                self.alive.remove(id);
                // The master refuses calls of a launch that has ended.
                self.answers.retain(|it| !matches!(it, Input::Reached(other, _) | Input::Announced(other, _) if other == id));
            }
            Input::Assigned if self.planner.is_ending() => return,
            Input::Assigned => {
                self.holders = self.planner.view().servers.into_keys().collect();
                self.roster = self
                    .planner
                    .trainers(&self.job)
                    .iter()
                    .map(|it| ContainerId::new("g0", it.instance))
                    .collect();
            }
            Input::Reached(id, _) if self.job.trainer(&id.group, 0).is_some() => {
                _ = self.roster.insert(id.clone())
            }
            Input::Saved(saved) => self.saved = saved.is_ok(),
            _ => {}
        }
        self.planner.observe(input, self.now);
        // Several inputs can come between two plans.
        if self.random.u8(..4) > 0 {
            self.plan();
        }
    }

    fn command(&mut self) {
        self.next_ticket += 1;
        let (ticket, limit) =
            (Ticket(self.next_ticket), Duration::from_secs(self.random.u64(1..9)));
        let group = match self.random.u8(..4) {
            0 if self.job.servers.is_some() => SERVERS.into(),
            _ => format!("g{}", self.random.u8(..4)),
        };
        // A rollback's containers have their grace, and so may those of the change before it.
        self.tickets.insert(ticket, self.now + limit + self.job.longest_grace());
        let change = match self.random.u8(..4) {
            0 => {
                let message = Message { name: "m".into(), ..Message::default() };
                let group = self.random.bool().then_some(group);
                return self.observe(Input::Send { ticket, group, message, limit });
            }
            1 => Change::Restart(vec![(group, self.random.bool().then(|| self.random.u32(..4)))]),
            _ => Change::Scale { group, instances: self.random.u32(..6) },
        };
        self.observe(Input::Change { ticket, change, limit });
    }

    /// A new listener fetches a message, and perhaps answers.
    fn listen(&mut self, id: ContainerId) {
        let caller =
            LaunchId { launch: self.planner.launch_of(&id).unwrap().unwrap(), id: id.clone() };
        let seen = Seen { listener: self.random.u64(..), ..Seen::default() };
        if let Some((number, _)) = self.planner.fetch(&caller, &seen) {
            assert!(self.delivered.insert((number, id.clone())), "a message came twice");
            if self.random.u8(..4) > 0 {
                self.observe(Input::Answered { id, message: Ticket(number), outcome: Ok(()) });
            }
        }
    }

    fn disturb(&mut self) {
        let victim = self.random.choice(&self.running).cloned();
        match (self.random.u8(..100), victim) {
            (0, _) => {
                let force = self.random.bool();
                self.observe(Input::Stop { force });
            }
            (1, Some(id)) if id.group != SERVERS => self.observe(Input::GaveUp(id, "no".into())),
            (2, Some(id)) => self.exit(&id, status(1)),
            (65..67, Some(id)) if id.group != SERVERS => self.observe(Input::Silent(id)),
            (75..90, Some(id)) if id.group == SERVERS && self.random.u8(..4) == 0 => {
                self.observe(Input::Evicted(id))
            }
            (67..75, _) => self.replace_master(),
            (3..20, Some(id)) if id.group != SERVERS => self.exit(&id, status(1)),
            (20..30, Some(id)) if id.group != SERVERS => self.exit(&id, status(0)),
            (30..35, Some(id)) => self.observe(Input::Listening(id)),
            (35..65, Some(id)) => self.listen(id),
            _ => self.command(),
        }
    }

    fn run(&mut self) {
        self.observe(Input::Begin);
        for turn in 0.. {
            if turn == WILD_TURNS {
                self.observe(Input::Stop { force: false });
            }
            if turn < WILD_TURNS && self.random.u8(..5) == 0 {
                self.disturb();
            } else if !self.answers.is_empty() {
                let answer = self.answers.remove(self.random.usize(..self.answers.len()));
                self.observe(answer);
            } else {
                self.plan();
                if self.planner.outcome().is_some() {
                    return;
                }
                // Time passes only to a deadline, so one that is missing shows as a hang.
                match self.planner.deadline().filter(|_| self.answers.is_empty()) {
                    Some(deadline) => self.now = deadline,
                    None => assert!(
                        !self.answers.is_empty() || (turn < WILD_TURNS && self.tickets.is_empty()),
                        "it hangs"
                    ),
                }
                self.plan();
            }
        }
    }
}

struct TellSeed(u64);

impl Drop for TellSeed {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("the seed was {}", self.0);
        }
    }
}

#[test]
fn no_node_is_over_capacity_no_id_runs_twice_and_every_command_is_answered() {
    let mut seen = BTreeSet::new();
    for seed in 0..SEEDS {
        let (_seed, mut random) = (TellSeed(seed), Rng::with_seed(seed));
        let job = random_job(&mut random);
        let (alive, launches, allowed, tickets, delivered) = Default::default();
        let mut world = World {
            planner: Planner::new(&job, SHARDS, job.nodes.clone()),
            now: Time::ZERO,
            answers: Vec::new(),
            running: Vec::new(),
            next_ticket: 0,
            saved: false,
            holders: BTreeSet::new(),
            roster: BTreeSet::new(),
            random,
            job,
            alive,
            launches,
            allowed,
            tickets,
            delivered,
            seen,
        };
        world.run();
        assert!(world.alive.is_empty() && world.tickets.is_empty());
        assert!(world.planner.nodes.status().iter().all(|node| node.cpus_taken == 0.0));
        let outcome = world.planner.outcome().unwrap();
        assert!(outcome != JobState::Completed || world.saved || world.job.servers.is_none());
        seen = world.seen;
        seen.insert(outcome.to_string());
    }
    let expected = "adopted completed failed stopped scaled restarted handled scale-rolled-back launch-timeout plugin-fault scaledservers restartedservers rewound dismissed relieved";
    assert!(expected.split(' ').all(|it| seen.contains(it)), "the seeds reach only {seen:?}");
}
