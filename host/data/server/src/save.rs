//! Writes a server's share of a checkpoint.

use std::path::PathBuf;
use std::time::Duration;

use futures::future::join_all;
use sateen_checkpoint::Contents;
use sateen_model::{Position, Refusal, ShardId};
use sateen_wire::{FrozenService, HoldService};
use tokio::task::spawn_blocking;

use crate::host::Thread;

/// The number of threads that write a save. One works while the other waits for the disk.
const WRITERS: usize = 2;
/// The most shard files that each writer has open.
const SHARDS_AT_ONCE: usize = 64;

pub(crate) struct Hold(pub(crate) sateen_service::Hold<Thread>);
pub(crate) struct Frozen(pub(crate) sateen_service::Frozen<Thread>);

impl HoldService for Hold {
    async fn reach(&self, lease: Option<Duration>) -> Result<Position, Refusal> {
        self.0.reach(lease).await
    }
}

impl FrozenService for Frozen {
    async fn save(&self, folder: PathBuf) -> Result<Vec<u8>, Refusal> {
        let failed = |error: &dyn std::error::Error| Refusal::Failed(error.to_string());
        let write = |shards: &[ShardId]| {
            let (shared, save) = (self.0.server.shared.clone(), self.0.save);
            let (shards, folder) = (shards.to_vec(), folder.clone());
            spawn_blocking(move || {
                let mut contents = Contents::default();
                for shards in shards.chunks(SHARDS_AT_ONCE) {
                    contents.merge(shared.store.save(shards, save, &folder)?);
                    shards.iter().for_each(|&shard| shared.store.thaw(shard, save));
                }
                Ok::<_, Refusal>(contents)
            })
        };
        let shares = self.0.shards.chunks(self.0.shards.len().div_ceil(WRITERS).max(1));
        let mut contents = Contents::default();
        for share in join_all(shares.map(write)).await {
            contents.merge(share.map_err(|error| failed(&error))??);
        }
        self.0.server.shared.check_health()?;
        serde_json::to_vec(&contents).map_err(|error| failed(&error))
    }
}
