//! Gives empty servers their shards: as a job begins, and when it has gone back to a checkpoint.

use std::path::PathBuf;

use futures::future::try_join_all;
use sateen_cluster::Cluster;
use sateen_model::{Position, ServerId, ShardId, ShardMap, TrainerId};
use sateen_params::checkpoint::Checkpoint;
use sateen_wire::{Attempts, CallError, Order, ServerStub};
use tokio::time::sleep;

use crate::master::{Master, off_thread};
use crate::planner::Input;

impl<C: Cluster> Master<C> {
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
