//! Takes a follower's request to its shards. Each is locked only while it is read.

use std::sync::Arc;

use sateen_model::{Epoch, Feed, FeedCursor, Refusal};

use super::ShardStore;
use crate::{Delivery, Receipt, Shard};

impl ShardStore {
    /// Reads the shards that have come to the request's revision. The others read themselves as
    /// they do. Answer once the receipts are safe, or a failover could take a row back.
    pub fn feed(&self, request: Feed) -> Result<(Arc<Delivery>, Vec<Receipt>), Refusal> {
        let delivery = Arc::new(Delivery::new(request, &self.budget));
        let feed = |shard: &mut Shard, cursor, term| shard.feed(&delivery, cursor, term);
        self.on_fed_shards(&delivery, feed).map(|receipts| (delivery.clone(), receipts))
    }

    /// Reads the shards that `delivery` still waits for. The receipts cover all that it has read.
    pub fn end_wait(&self, delivery: &Delivery) -> Result<Vec<Receipt>, Refusal> {
        self.on_fed_shards(delivery, |shard, _, _| {
            shard.deliver_where(|it| std::ptr::eq(it, delivery));
            Ok(())
        })
    }

    fn on_fed_shards(
        &self,
        delivery: &Delivery,
        work: impl Fn(&mut Shard, Option<FeedCursor>, Epoch) -> Result<(), Refusal>,
    ) -> Result<Vec<Receipt>, Refusal> {
        let on_shard = |&(id, cursor)| {
            let replica = self.shard(id)?;
            let written = replica.write(|shard| {
                let term = replica.log.lock().term();
                work(shard, cursor, term)
            });
            written.map(|((), receipt)| receipt)
        };
        delivery.request.shards.iter().map(on_shard).collect()
    }
}
