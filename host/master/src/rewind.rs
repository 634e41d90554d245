//! Gives empty servers their shards: as a job begins, and when it goes back to a checkpoint.

use std::collections::BTreeSet;
use std::path::PathBuf;

use futures::future::try_join_all;
use sateen_cluster::Cluster;
use sateen_model::{Position, ServerId, ShardId, ShardMap, TrainerId};
use sateen_params::checkpoint::Checkpoint;
use sateen_wire::{Attempts, CallError, Order, ServerStub};
use tokio::time::sleep;

use crate::Event;
use crate::master::{Master, off_thread};
use crate::planner::Input;

/// To one checkpoint. What kills a server each time, such as a model that outgrows it, will again.
const MAX_REWINDS: u32 = 3;

impl<C: Cluster> Master<C> {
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

    /// The planner limits this, and ends the job if a server dies meanwhile.
    pub(crate) async fn assign(&self) -> Result<(), String> {
        let (checkpoint, start) = self.origin().await?;
        let wanted = || {
            let planner = self.planner.borrow();
            let map = self.book.borrow().fleet.first_map(&planner.view());
            Some((map.filter(|_| !planner.is_ending())?, planner.trainers(&self.stored.job)))
        };
        let mut attempts = Attempts::default();
        while let Some((map, trainers)) = wanted() {
            let fill = |&server| self.fill(server, &map, &trainers, &start, &checkpoint);
            let filled = try_join_all(map.addresses().keys().map(fill)).await;
            let is_filled =
                attempts.judge(filled).map_err(|refusal| refusal.to_string())?.is_some();
            if is_filled && wanted() == Some((map.clone(), trainers)) {
                self.book.borrow_mut().fleet.begin(map, start.step);
                self.step.set(start.step);
                self.observe(Input::Assigned);
                break;
            }
            sleep(attempts.pause()).await;
        }
        Ok(())
    }

    async fn origin(&self) -> Result<(Option<PathBuf>, Position), String> {
        let Some((path, _)) = self.book.borrow().tally.rewound.clone() else {
            return Ok((self.stored.resume.clone(), self.stored.start.clone()));
        };
        off_thread(move || Checkpoint::open(&path).map(|it| (Some(path), it.manifest().position())))
            .await
    }

    async fn fill(
        &self,
        id: ServerId,
        map: &ShardMap,
        trainers: &[TrainerId],
        start: &Position,
        checkpoint: &Option<PathBuf>,
    ) -> Result<(), CallError> {
        let held = map.holders().iter().zip(0..).filter(|(it, _)| it.copies.contains(&id));
        let fill = Order::Fill {
            shards: held.map(|(_, shard)| ShardId(shard)).collect(),
            trainers: trainers.to_vec(),
            start: start.clone(),
            checkpoint: checkpoint.clone(),
        };
        let follow = Order::Follow(self.book.borrow().fleet.optimizers().clone());
        self.durable().await;
        let server = ServerStub::connect(&map.addresses()[&id], &self.token).await?;
        server.order::<()>(self.tenure.epoch, &follow).await?;
        server.order(self.tenure.epoch, &fill).await
    }
}
