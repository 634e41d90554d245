//! Finds nodes for containers: the host filters by capacity, and a policy scores what is left.
//!
//! Each policy is asked about one container at a time, so that it sees where the last one went.
//! Policies do not wait for each other, so capacity is checked again when an answer comes.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use sateen_model::placement::{Ranking, Request};
use sateen_model::{ANY_NODE, Backoff, ContainerId, LaunchId, Offer, Role};
use sateen_status::{Event, PendingStatus};

use super::instance::{Instance, LiveLaunch, Phase, Search};
use super::{Action, Planner, Time};

/// Bounds on when a policy that refused every node is asked again, if no container has ended.
const SOONEST_RETRY: Duration = Duration::from_millis(10);
const LATEST_RETRY: Duration = Duration::from_secs(5);
const AFTER_FAULTS: Backoff = Backoff::from_millis(500, 30_000);
/// The most nodes, and the most distinct reasons, that are listed for one pending container.
const LISTED_NODES: usize = 64;
const LISTED_REASONS: usize = 3;

#[derive(Debug)]
pub(super) struct Policy {
    plugin: String,
    /// How many of this policy's containers are on each node, and in each rack.
    on_node: Vec<u32>,
    in_rack: Vec<u32>,
    asked: Option<PlacementCall>,
}

#[derive(Debug)]
struct PlacementCall {
    group: usize,
    instance: usize,
    /// When the search began, which tells it from a later one for the same instance.
    since: Time,
    nodes: Vec<usize>,
    releases: u64,
    at: Time,
}

impl Policy {
    pub(super) fn new(plugin: &str, nodes: usize) -> Self {
        let (on_node, in_rack) = (vec![0; nodes], vec![0; nodes]);
        Self { plugin: plugin.to_owned(), on_node, in_rack, asked: None }
    }
}

impl Planner {
    fn policy_of(&mut self, group: usize) -> &mut Policy {
        let name = &self.groups[group].spec.needs.placement;
        self.policies.get_mut(name).expect("a job has each policy that its groups name")
    }

    fn search(&mut self, group: usize, instance: usize) -> Option<&mut Search> {
        match &mut self.groups[group].instances.get_mut(instance)?.phase {
            Phase::Unplaced(search) => Some(search),
            _ => None,
        }
    }

    pub(super) fn place(&mut self) {
        let (now, releases) = (self.now, self.nodes.releases);
        let is_due = |search: &Search| {
            search.retry.is_some_and(|retry| now >= retry)
                || search.releases.is_some_and(|seen| seen != releases)
        };
        for group in 0..self.groups.len() {
            let mut no_room = None;
            for instance in 0..self.groups[group].instances.len() {
                if self.policy_of(group).asked.is_some() {
                    break;
                }
                let Some(since) =
                    self.search(group, instance).filter(|it| is_due(it)).map(|it| it.since)
                else {
                    continue;
                };
                if no_room.is_none() {
                    let nodes = Vec::from_iter(
                        self.nodes
                            .places()
                            .filter(|&node| self.nodes.fits(node, &self.groups[group].spec)),
                    );
                    if !nodes.is_empty() {
                        self.ask(PlacementCall {
                            group,
                            instance,
                            since,
                            nodes,
                            releases,
                            at: now,
                        });
                        break;
                    }
                    no_room = Some(self.explain(group, BTreeMap::new()));
                }
                if self.cluster_queues {
                    // Only a cluster that sees the demand can add a node, or make room on one.
                    let life = LiveLaunch::new(self.node_named(ANY_NODE), now);
                    self.launch(group, instance, LiveLaunch { is_queued: true, ..life });
                    continue;
                }
                let why = no_room.clone();
                self.groups[group].instances[instance].phase = Phase::Unplaced(Search {
                    since,
                    releases: Some(releases),
                    why,
                    ..Search::default()
                });
            }
        }
    }

    fn ask(&mut self, question: PlacementCall) {
        let group = &self.groups[question.group];
        let name = group.spec.needs.placement.clone();
        let Policy { on_node, in_rack, .. } = &self.policies[&name];
        let candidate = |&node: &usize| {
            self.nodes.candidate(node, on_node[node], in_rack[self.nodes.rack(node)])
        };
        let request = Request {
            container: group.id(question.instance),
            asks: group.spec.needs.resources,
            waited: self.now - question.since,
            nodes: question.nodes.iter().map(candidate).collect(),
        };
        self.actions.push(Action::Place { policy: name, request });
        let group = question.group;
        self.policy_of(group).asked = Some(question);
    }

    pub(super) fn ranked(&mut self, name: &str, ranking: Result<Ranking, String>) {
        let Some(policy) = self.policies.get_mut(name) else { return };
        let Some(question) = policy.asked.take() else { return };
        let plugin = policy.plugin.clone();
        if let Some(reason) = ranking.as_ref().err().filter(|_| !self.is_faulting(name)) {
            let role = Role::Placement;
            self.record(Event::PluginFault {
                role,
                name: name.into(),
                plugin,
                reason: reason.clone(),
            });
        }

        let PlacementCall { group, instance, since, nodes, releases, at } = question;
        let Some(faults) =
            self.search(group, instance).filter(|it| it.since == since).map(|it| it.faults)
        else {
            return;
        };
        let ranking = match ranking {
            Ok(ranking) => ranking,
            Err(fault) => {
                let cause = fault.lines().next().unwrap_or_default();
                let why =
                    PendingStatus::because(format!("placement `{name}` is tried again: {cause}"));
                let retry = Some(self.now + AFTER_FAULTS.after(faults));
                let search = Search {
                    since,
                    retry,
                    releases: None,
                    faults: faults + 1,
                    why: Some(why.into()),
                };
                self.groups[group].instances[instance].phase = Phase::Unplaced(search);
                return;
            }
        };

        match ranking.best().map(|at| nodes[at]) {
            Some(node) if self.nodes.fits(node, &self.groups[group].spec) => {
                self.launch(group, instance, LiveLaunch::new(node, self.now))
            }
            // Another policy has taken that room meanwhile, and the search is still due.
            Some(_) => {}
            None => {
                let Ranking { verdicts, ask_again } = ranking;
                let refusal = |why: String| format!("refused by `{name}`: {why}");
                let refusals = nodes
                    .into_iter()
                    .zip(verdicts.into_iter().filter_map(Result::err).map(refusal));
                let why = Some(self.explain(group, refusals.collect()));
                let retry =
                    Some(at + ask_again.unwrap_or(LATEST_RETRY).clamp(SOONEST_RETRY, LATEST_RETRY));
                let search = Search { since, retry, releases: Some(releases), faults: 0, why };
                self.groups[group].instances[instance].phase = Phase::Unplaced(search);
            }
        }
    }

    pub(super) fn offered(&mut self, offers: Vec<Offer>) {
        self.nodes.update(offers);
        // Count each policy's containers again, since racks may have changed too.
        let none = vec![0; self.nodes.names().len()];
        self.policies
            .values_mut()
            .for_each(|it| (it.on_node, it.in_rack) = (none.clone(), none.clone()));
        for group in 0..self.groups.len() {
            let nodes = self.groups[group].instances.iter().filter_map(|it| Some(it.life()?.node));
            Vec::from_iter(nodes).into_iter().for_each(|node| self.count_peer(group, node, 1));
        }
    }

    /// Notes a policy's new plugin, and at once retries the containers that the old one refused.
    pub(super) fn policy_swapped(&mut self, name: &str, plugin: String) {
        self.policies.get_mut(name).into_iter().for_each(|policy| policy.plugin = plugin.clone());
        let groups = self.groups.iter_mut().filter(|group| group.spec.needs.placement == name);
        for instance in groups.flat_map(|group| &mut group.instances) {
            if let Phase::Unplaced(search) = &mut instance.phase {
                (search.retry, search.faults) = (Some(Time::ZERO), 0);
            }
        }
    }

    /// Whether a container is pending on a fault of this policy. Further faults record no event.
    fn is_faulting(&self, policy: &str) -> bool {
        let groups = self.groups.iter().filter(|group| group.spec.needs.placement == policy);
        let mut instances = groups.flat_map(|group| &group.instances);
        instances.any(|it| matches!(it.phase, Phase::Unplaced(Search { faults: 1.., .. })))
    }

    /// Why no node takes a container, given the policy's reasons by node.
    fn explain(&self, group: usize, mut refusals: BTreeMap<usize, String>) -> Arc<PendingStatus> {
        let (mut nodes, mut run) = (BTreeMap::new(), BTreeMap::<String, usize>::new());
        for node in self.nodes.places() {
            let Some(why) = refusals
                .remove(&node)
                .or_else(|| self.nodes.why_not(node, &self.groups[group].spec))
            else {
                continue;
            };
            if nodes.len() < LISTED_NODES {
                nodes.insert(self.nodes.name(node).to_owned(), why.clone());
            }
            *run.entry(why).or_default() += 1;
        }
        let mut run = Vec::from_iter(run);
        run.sort_by_key(|(_, count)| std::cmp::Reverse(*count));
        let commonest =
            run.iter().take(LISTED_REASONS).map(|(why, count)| format!("on {count}, {why}"));
        let more = if run.len() > LISTED_REASONS { "; …" } else { "" };
        let reason = format!("no node takes it: {}{more}", Vec::from_iter(commonest).join("; "));
        Arc::new(PendingStatus { reason, nodes })
    }

    /// The index of a node, which the cluster need not offer.
    pub(super) fn node_named(&mut self, name: &str) -> usize {
        let node = self.nodes.named(name);
        for Policy { on_node, in_rack, .. } in self.policies.values_mut() {
            [on_node, in_rack].into_iter().for_each(|counts| counts.resize(self.nodes.len(), 0));
        }
        node
    }

    /// Books a container on the node where it is, in place of that which it was launched for.
    pub(super) fn landed(&mut self, id: &ContainerId, node: &str) {
        let (Ok(group), node) = (self.find(&id.group), self.node_named(node)) else { return };
        let Some(life) = self.instance_mut(id).and_then(Instance::life_mut) else { return };
        let before = std::mem::replace(&mut life.node, node);
        if before != node {
            self.release(group, id, before);
            self.book(group, id, node);
        }
    }

    pub(super) fn launch(&mut self, group: usize, instance: usize, life: LiveLaunch) {
        let node = life.node;
        self.launches += 1;
        let it = &mut self.groups[group].instances[instance];
        it.restarts += u32::from(it.launch > 0 && !std::mem::take(&mut it.was_refused));
        (it.launch, it.phase) = (self.launches, Phase::Alive(life));
        self.occupy(group, instance, node);
    }

    /// Books the node's resources for an instance's current launch, and orders that launch.
    pub(super) fn occupy(&mut self, place: usize, instance: usize, node: usize) {
        let group = &self.groups[place];
        let which = LaunchId { id: group.id(instance), launch: group.instances[instance].launch };
        let (instances, is_attached) = (group.size, group.spec.attached);
        self.book(place, &which.id, node);
        if !is_attached {
            let node = self.nodes.name(node).to_owned();
            self.actions.push(Action::Launch { which, node, instances });
        }
    }

    fn book(&mut self, group: usize, id: &ContainerId, node: usize) {
        self.count_peer(group, node, 1);
        self.nodes.take(node, id, &self.groups[group].spec);
    }

    pub(super) fn release(&mut self, group: usize, id: &ContainerId, node: usize) {
        self.count_peer(group, node, -1);
        self.nodes.release(node, id, self.groups[group].spec.needs.resources);
    }

    fn count_peer(&mut self, group: usize, node: usize, change: i32) {
        let rack = self.nodes.rack(node);
        let policy = self.policy_of(group);
        for count in [&mut policy.on_node[node], &mut policy.in_rack[rack]] {
            *count = count.strict_add_signed(change);
        }
    }
}
