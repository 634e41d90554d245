//! Gives empty servers their shards: as a job begins, and when it has gone back to a checkpoint.

use std::path::{Path, PathBuf};

use futures::future::try_join_all;
use sateen_model::{LaunchId, Position, Refusal, ServerId, ShardId, ShardMap, TrainerId};
use sateen_params::checkpoint::Checkpoint;
use sateen_wire::{Attempts, CallError, Order, ServerStub};
use tokio::time::sleep;

use crate::master::{Master, off_thread};
use crate::planner::Input;

impl Master {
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

    async fn origin(&self) -> Result<(Option<Checkpoint>, Position), String> {
        let rewound = self.book.borrow().tally.rewound.clone().map(|(path, _)| path);
        let path = rewound.clone().or(self.stored.resume.clone());
        let checkpoint =
            off_thread(move || path.as_deref().map(Checkpoint::open).transpose()).await?;
        let start = rewound.and(checkpoint.as_ref()).map(|it| it.manifest().position());
        Ok((checkpoint, start.unwrap_or_else(|| self.stored.start.clone())))
    }

    async fn fill(
        &self,
        id: ServerId,
        map: &ShardMap,
        trainers: &[TrainerId],
        start: &Position,
        checkpoint: &Option<Checkpoint>,
    ) -> Result<(), CallError> {
        let held = map.holders().iter().zip(0..).filter(|(it, _)| it.copies.contains(&id));
        let shards = Vec::from_iter(held.map(|(_, shard)| ShardId(shard)));
        let fill = Order::Fill {
            shards: shards.clone(),
            trainers: trainers.to_vec(),
            start: start.clone(),
            checkpoint: checkpoint.as_ref().map(|it| it.path().to_owned()),
        };
        let follow = Order::Follow(self.book.borrow().fleet.optimizers().clone());
        self.durable().await;
        let server = ServerStub::connect(&map.addresses()[&id], &self.credentials).await?;
        server.order::<()>(self.tenure.epoch, &follow).await?;
        let filled = server.order(self.tenure.epoch, &fill);
        match checkpoint {
            Some(it) => self.lending(id, it.path(), &it.files_of(&shards), filled).await,
            None => filled.await,
        }
    }

    /// Awaits `work`, for which a server reads `files` of `folder`, or adds some.
    pub(crate) async fn lending<T>(
        &self,
        server: ServerId,
        folder: &Path,
        files: &[PathBuf],
        work: impl Future<Output = Result<T, CallError>>,
    ) -> Result<T, CallError> {
        let id = self.planner.borrow().server(server).ok_or(Refusal::StaleMap)?;
        let which = LaunchId { id, launch: server.0 };
        self.cluster.lend(&which, folder, files).await?;
        let (done, returned) = (work.await, self.cluster.take_back(&which, folder).await);
        done.and_then(|done| returned.map(|()| done))
    }
}
