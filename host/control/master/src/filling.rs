//! Gives empty servers their shards: as a job begins, and when it has gone back to a checkpoint.

use futures::future::try_join_all;
use sateen_checkpoint::{Checkpoint, CheckpointError};
use sateen_model::{Position, ServerId, ShardId, ShardMap, TrainerId};
use sateen_planner::Input;
use sateen_wire::{Attempts, CallError, Order, ServerStub, off_thread};
use tokio::time::sleep;

use crate::core::Core;

struct Origin {
    checkpoint: Option<Checkpoint>,
    start: Position,
    /// Whether an earlier run saved the checkpoint.
    is_resumed: bool,
}

impl Core {
    /// Fills the servers. The planner times this out, and ends the job if a server dies meanwhile.
    pub(crate) async fn fill_servers(&self) -> Result<(), String> {
        let origin = self.origin().await?;
        let _ = self.until(|it| Ok((it.is_ending() || !it.is_rewinding()).then_some(()))).await;
        let wanted = || {
            let planner = self.planner.borrow();
            let map = self.state.borrow().fleet.first_map(&planner.view());
            Some((map.filter(|_| !planner.is_ending())?, planner.trainers(&self.stored.job)))
        };
        let mut attempts = Attempts::default();
        while let Some((map, trainers)) = wanted() {
            let fill = |&server| self.fill(server, &map, &trainers, &origin);
            let filled = try_join_all(map.addresses().keys().map(fill)).await;
            let is_filled =
                attempts.judge(filled).map_err(|refusal| refusal.to_string())?.is_some();
            if is_filled && wanted() == Some((map.clone(), trainers)) {
                self.state.borrow_mut().fleet.begin(map, origin.start.step);
                self.step.set(origin.start.step);
                self.observe(Input::Assigned);
                break;
            }
            sleep(attempts.pause()).await;
        }
        Ok(())
    }

    async fn origin(&self) -> Result<Origin, String> {
        let (stored, copies) = (self.stored.clone(), self.dir.renamed_checkpoint());
        let rewound = self.state.borrow().run.rewinds.rewound.clone();
        let Some(path) = rewound.map_or(stored.resume.clone(), |(path, _)| path) else {
            return Ok(Origin { checkpoint: None, start: stored.start, is_resumed: false });
        };
        off_thread(move || {
            let checkpoint = Checkpoint::open(&path)?;
            if Some(&path) != stored.resume.as_ref() {
                let manifest = checkpoint.manifest();
                let (start, is_resumed) =
                    (manifest.position.clone(), stored.lineage.continues(&manifest.lineage));
                return Ok(Origin { checkpoint: Some(checkpoint), start, is_resumed });
            }
            let checkpoint = match stored.renamed.is_empty() {
                true => checkpoint,
                false => Checkpoint::open(&copies)
                    .or_else(|_| checkpoint.copy_renamed(&stored.renamed, &copies))?,
            };
            Ok::<_, CheckpointError>(Origin {
                checkpoint: Some(checkpoint),
                start: stored.start,
                is_resumed: true,
            })
        })
        .await
    }

    async fn fill(
        &self,
        id: ServerId,
        map: &ShardMap,
        trainers: &[TrainerId],
        Origin { checkpoint, start, is_resumed }: &Origin,
    ) -> Result<(), CallError> {
        let held = map.holders().iter().zip(0..).filter(|(it, _)| it.copies.contains(&id));
        let shards = Vec::from_iter(held.map(|(_, shard)| ShardId(shard)));
        let fill = Order::Fill {
            shards: shards.clone(),
            trainers: trainers.to_vec(),
            start: start.clone(),
            checkpoint: checkpoint.as_ref().map(|it| it.path().to_owned()),
            is_resumed: *is_resumed,
        };
        let follow = Order::Follow(self.state.borrow().fleet.optimizers().clone());
        self.durable().await;
        let server = ServerStub::connect(&map.addresses()[&id], &self.credentials).await?;
        server.order::<()>(self.tenure.epoch, &follow).await?;
        let limit = Order::Limit(self.state.borrow().fleet.limits().of(id));
        server.order::<()>(self.tenure.epoch, &limit).await?;
        let filled = server.order(self.tenure.epoch, &fill);
        match checkpoint {
            Some(it) => self.lending(id, it.path(), &it.files_of(&shards), filled).await,
            None => filled.await,
        }
    }
}
