//! Keeps recent means of where the job's time and memory go. None of it is stored for a successor.

mod memory;
mod tables;

use std::collections::BTreeMap;
use std::time::Duration;

use sateen_model::{ContainerId, LaunchId, READ_EVERY, Reading, TrainerId};
use sateen_planner::Time;
use sateen_status::{Bottleneck, FollowerStatus, TrainerTime};

use crate::core::Core;
pub(crate) use memory::MemoryTrends;
pub(crate) use tables::Tables;

/// A trainer's shares are means over about this time.
const MEAN_SECONDS: f64 = 4.0;
/// The roster reports ten times a second. What it says holds for no longer than this, since all
/// that a trainer does beside a silent server is to wait for that server.
const REPORT_HOLDS: Duration = Duration::from_millis(150);

#[derive(Default)]
pub(crate) struct Clients {
    trainers: BTreeMap<ContainerId, Trainer>,
    roster_heard: Time,
    /// By connection.
    followers: BTreeMap<u64, Follower>,
}

/// Its sums of seconds fade, so that their ratios are recent means.
#[derive(Default)]
struct Trainer {
    launch: u64,
    id: TrainerId,
    heard: Time,
    has_finished: bool,
    /// By its own account: in all, in pulls, in pushes and waiting for others, and then its steps.
    own: [f64; 5],
    /// By the roster's: in all, and waiting for other trainers.
    seen: [f64; 2],
}

struct Follower {
    name: String,
    step: u64,
    age: Duration,
    heard: Time,
}

/// Adds to sums of which the first is of seconds, and fades them by that time.
fn fade_in<const N: usize>(sums: &mut [f64; N], new: [f64; N], mean_seconds: f64) {
    let kept = (-new[0] / mean_seconds).exp();
    sums.iter_mut().zip(new).for_each(|(sum, new)| *sum = *sum * kept + new);
}

/// The time since a reading, once the next is overdue.
fn silence(heard: Time, now: Time) -> Duration {
    Some(now.saturating_sub(heard)).filter(|it| *it > 2 * READ_EVERY).unwrap_or_default()
}

impl Clients {
    pub(crate) fn hear_roster(&mut self, held_up: &[TrainerId], now: Time) {
        let gap = now.saturating_sub(std::mem::replace(&mut self.roster_heard, now));
        for trainer in self.trainers.values_mut() {
            let waited = held_up
                .binary_search(&trainer.id)
                .map_or(Duration::ZERO, |_| gap.min(REPORT_HOLDS));
            fade_in(&mut trainer.seen, [gap, waited].map(|it| it.as_secs_f64()), MEAN_SECONDS);
        }
    }

    pub(crate) fn hang_up(&mut self, connection: u64) {
        self.followers.remove(&connection);
    }
}

impl Trainer {
    fn time(&self, now: Time) -> TrainerTime {
        // One that is paused or hangs takes no step, and is in no call that the servers could end.
        let mut own = self.own;
        fade_in(
            &mut own,
            [silence(self.heard, now).as_secs_f64(), 0.0, 0.0, 0.0, 0.0],
            MEAN_SECONDS,
        );
        let [_, pulls, pushes, outside, steps_per_second] = own.map(|it| it / own[0]);
        let held_up = (self.seen[1] / self.seen[0].max(f64::MIN_POSITIVE)).min(pushes);
        let compute = (1.0 - pulls - pushes - outside).max(0.0);
        let (pushes, others) = (pushes - held_up, outside + held_up);
        TrainerTime { compute, pulls, pushes, others, steps_per_second }
    }
}

impl Core {
    pub(crate) fn take_reading(&self, connection: u64, caller: LaunchId, reading: Reading) {
        let Clients { trainers, followers, .. } = &mut *self.clients.borrow_mut();
        match reading {
            Reading::Trainer { elapsed, pulls, pushes, others, steps } => {
                let LaunchId { id: own, launch } = caller;
                let Some(id) = self.stored.job.trainer(&own.group, own.instance) else { return };
                let trainer = trainers.entry(own).or_default();
                if trainer.launch != launch || trainer.has_finished {
                    *trainer = Trainer { launch, id, ..Trainer::default() };
                }
                trainer.heard = self.now();
                let [all, pulls, pushes, others] =
                    [elapsed.max(READ_EVERY), pulls, pushes, others].map(|it| it.as_secs_f64());
                fade_in(&mut trainer.own, [all, pulls, pushes, others, steps as f64], MEAN_SECONDS);
            }
            Reading::Finished => {
                let finished =
                    Trainer { launch: caller.launch, has_finished: true, ..Trainer::default() };
                trainers.insert(caller.id, finished);
            }
            Reading::Follower { name, step, age } => {
                let name = followers
                    .remove(&connection)
                    .map_or_else(|| self.fit_to_show(&name), |it| it.name);
                followers.insert(connection, Follower { name, step, age, heard: self.now() });
            }
        }
    }

    /// Of the trainers that run.
    pub(crate) fn trainer_times(&self) -> BTreeMap<ContainerId, TrainerTime> {
        let (planner, trainers) = (self.planner.borrow(), &mut self.clients.borrow_mut().trainers);
        trainers
            .retain(|id, it| !planner.has_ended(&LaunchId { id: id.clone(), launch: it.launch }));
        trainers
            .iter()
            .filter(|(_, it)| !it.has_finished)
            .map(|(id, it)| (id.clone(), it.time(self.now())))
            .collect()
    }

    /// Of several followers in one process, it gives the oldest.
    pub(crate) fn followers(&self) -> BTreeMap<String, FollowerStatus> {
        let status = |Follower { name, step, age, heard }: &Follower| {
            // One whose reading is overdue may be paused, and then it ages.
            let age_seconds = age.saturating_add(silence(*heard, self.now())).as_secs_f64();
            (name.clone(), FollowerStatus { step: *step, age_seconds })
        };
        let mut all = Vec::from_iter(self.clients.borrow().followers.values().map(status));
        all.sort_by(|a, b| a.1.age_seconds.total_cmp(&b.1.age_seconds));
        all.into_iter().collect()
    }

    pub(crate) fn bottleneck(&self) -> Option<Bottleneck> {
        let trains = self.planner.borrow().is_ready() && !self.planner.borrow().is_ending();
        let (times, tables) = (trains.then(|| self.trainer_times())?, self.tables.all.borrow());
        let absent =
            times.values().any(|it| it.others > 0.0).then(|| self.absent_trainer()).flatten();
        Bottleneck::of(&times, absent.as_ref(), &self.server_shards(), &tables)
    }

    /// A trainer that has not ended, and has sent no reading.
    fn absent_trainer(&self) -> Option<ContainerId> {
        let (groups, clients) =
            (self.planner.borrow().status(&self.stored).groups, self.clients.borrow());
        let trainers = groups.iter().filter(|(name, _)| self.stored.job.trainer(name, 0).is_some());
        let mut due = trainers.flat_map(|(name, group)| {
            let unended = group.instances.iter().filter(|it| !it.state.is_final());
            unended.map(|it| ContainerId::new(name, it.id))
        });
        due.find(|id| !clients.trainers.contains_key(id))
    }
}
