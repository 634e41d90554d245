//! Decides where a job goes back to when it has lost a shard.

use std::collections::BTreeSet;

use sateen_model::ServerId;
use sateen_params::checkpoint::Checkpoint;

use crate::Event;
use crate::master::Master;
use crate::planner::Input;

/// To one checkpoint. What kills a server each time, such as a model that outgrows it, will again.
const MAX_REWINDS: u32 = 3;

impl Master {
    /// The last copy of some shard has gone with `servers`.
    pub(crate) fn lose(&self, servers: &BTreeSet<ServerId>) {
        let fates = Vec::from_iter(servers.iter().filter_map(|&it| self.planner.borrow().fate(it)));
        let reason = format!(
            "the parameter server {}; it held the only copy of its shards",
            fates.join(", and ")
        );
        let (checkpoint, times) = match self.way_back() {
            Ok(way) => way,
            Err(why) => {
                return self.observe(Input::Lost {
                    reason: format!("{reason}, and {why}"),
                    rewinds: false,
                });
            }
        };
        let (step, checkpoint) = (checkpoint.manifest().step, checkpoint.path().to_owned());
        let steps_lost = self.step.replace(step).saturating_sub(step);
        self.book.borrow_mut().tally.rewound = Some((checkpoint.clone(), times));
        self.book.borrow_mut().tally.step = step;
        self.observe(Input::Lost { reason: reason.clone(), rewinds: true });
        self.record(Event::JobRewound { checkpoint, step, steps_lost, reason });
    }

    /// The newest checkpoint that is still there, and how often the job will have gone back to it.
    fn way_back(&self) -> Result<(Checkpoint, u32), String> {
        let tally = &self.book.borrow().tally;
        let mut known =
            [&tally.checkpoint, &tally.own_checkpoint, &self.stored.resume].into_iter().flatten();
        let checkpoint = known.find_map(|path| Checkpoint::open(path).ok());
        let checkpoint = checkpoint.ok_or("there is no checkpoint to go back to")?;
        let earlier = tally.rewound.as_ref().filter(|(path, _)| path == checkpoint.path());
        let (times, path) = (earlier.map_or(0, |(_, times)| *times), checkpoint.path().display());
        match times {
            _ if self.planner.borrow().is_ending() => Err(format!("the last checkpoint is {path}")),
            MAX_REWINDS.. => Err(format!("the job has gone back to {path} {times} times already")),
            _ => Ok((checkpoint, times + 1)),
        }
    }
}
