//! Stores and restores the planner. The types that this file names are part of the stored format.
//!
//! A successor cannot know which of the last actions were carried out. So it repeats all that may
//! be unfinished, and the executor makes each of them safe to repeat.

use sateen_model::{Node, Records};
use sateen_spec::Job;
use serde::de::Error as _;
use serde::{Deserialize, Serialize};
use serde_json::{Error, Result};

use super::instance::Phase;
use super::{Action, Ending, Planner, Task, Ticket, Time};

#[derive(Serialize, Deserialize)]
struct Progress {
    begun: bool,
    running: bool,
    launches: u64,
    events: u64,
    assigned: bool,
    saved: bool,
    ending: Option<(Ending, Option<String>)>,
    force: bool,
    start_limit: Option<Time>,
}

#[derive(Serialize, Deserialize)]
struct GroupProgress {
    size: u32,
    /// The number of instances, including those that are being scaled away.
    instances: usize,
    started: bool,
    timed_out: bool,
    #[serde(default)]
    has_connected: bool,
    #[serde(default)]
    least_size: Option<(u32, String)>,
}

impl Planner {
    /// Stores the planner's state. Call it only right after a plan, since actions are not stored.
    pub fn store(&self, records: &mut Records) -> Result<()> {
        assert!(self.actions.is_empty());
        let progress = Progress {
            begun: self.begun,
            running: self.running,
            launches: self.launches,
            events: self.events,
            assigned: self.assign == Task::Done,
            saved: self.save == Task::Done,
            ending: self.ending.clone(),
            force: self.force,
            start_limit: self.start_limit,
        };
        records.put("progress", &progress)?;
        records.put("changes", &self.changes)?;
        // Instances refer to nodes by index, and an attached process brings its own.
        if self.nodes_can_change || self.groups.iter().any(|group| group.spec.attached) {
            records.put("nodes", &self.nodes.names())?;
        }
        for group in &self.groups {
            let (name, instances) = (&group.spec.name, group.instances.len());
            let (size, started, timed_out) = (group.size, group.started, group.timed_out);
            let (has_connected, least_size) = (group.has_connected, group.least_size.clone());
            records.put(
                format!("group/{name}"),
                &GroupProgress { size, instances, started, timed_out, has_connected, least_size },
            )?;
            for (id, instance) in group.instances.iter().enumerate() {
                records.put(format!("instance/{name}/{id}"), instance)?;
            }
        }
        let mut letters = self.mail.0.iter();
        letters
            .try_for_each(|(ticket, letter)| records.put(format!("message/{}", ticket.0), letter))
    }

    pub fn restore(job: &Job, shards: u32, nodes: Vec<Node>, records: &Records) -> Result<Self> {
        // Restored nodes have no capacity limits until the cluster reports their current state.
        let known = records.get::<Option<Vec<String>>>("nodes")?;
        let known = known
            .map(|names| names.into_iter().map(|name| Node { name, ..Node::default() }).collect());
        let mut planner = Self::new(job, shards, known.unwrap_or(nodes));
        let Some(progress) = records.get::<Option<Progress>>("progress")? else {
            return Ok(planner);
        };
        let task = |done| if done { Task::Done } else { Task::Due };
        (planner.assign, planner.save) = (task(progress.assigned), task(progress.saved));
        (planner.begun, planner.running) = (progress.begun, progress.running);
        (planner.launches, planner.events) = (progress.launches, progress.events);
        (planner.ending, planner.force) = (progress.ending, progress.force);
        planner.start_limit = progress.start_limit;
        planner.changes = records.get("changes")?;
        let letters = records.all("message/")?.into_iter();
        planner.mail.0 = letters.map(|(number, letter)| (Ticket(number), letter)).collect();
        (0..planner.groups.len()).try_for_each(|place| planner.restore_group(place, records))?;
        Ok(planner)
    }

    fn restore_group(&mut self, place: usize, records: &Records) -> Result<()> {
        let group = &mut self.groups[place];
        let name = group.spec.name.clone();
        let GroupProgress { size, instances, started, timed_out, has_connected, least_size } =
            records.get(&format!("group/{name}"))?;
        (group.size, group.started, group.timed_out) = (size, started, timed_out);
        (group.has_connected, group.least_size) = (has_connected, least_size);
        let read = |id| records.get(&format!("instance/{name}/{id}"));
        group.instances = (0..instances.max(size as usize)).map(read).collect::<Result<_>>()?;

        for id in 0..self.groups[place].instances.len() {
            let group = &mut self.groups[place];
            let trainer = group.id(id);
            let instance = &mut group.instances[id];
            self.actions
                .extend(instance.settling.map(|leaves| Action::ReportExit { trainer, leaves }));
            match &mut instance.phase {
                Phase::Unplaced(search) => search.retry = Some(Time::ZERO),
                Phase::Alive(life) => {
                    let node = life.node;
                    if !self.nodes.fits(node, &group.spec) {
                        return Err(Error::custom(format!("{name}/{id} does not fit its node")));
                    }
                    self.occupy(place, id, node);
                }
                Phase::Waiting(_) | Phase::Done(_) => {}
            }
        }
        Ok(())
    }

    /// Whether the planner will answer the command with this ticket.
    pub fn has_ticket(&self, ticket: Ticket) -> bool {
        self.changes.has(ticket) || self.mail.0.contains_key(&ticket)
    }
}
